"""The bus as a gateway uses it."""

from functools import partial

from tokenwire.bus.accounts import limits, lists, moving, spans, unfinished, usage, webhooks
from tokenwire.bus.lifecycle import create, images, pieces, record, stop, sweep, watch
from tokenwire.bus.log import reader
from tokenwire.bus.placement import workers
from tokenwire.bus.server.clients import AsyncClient
from tokenwire.settings import GatewaySettings


class GatewayBus(AsyncClient):
    """Each method is a function of the folder that holds its script."""

    def __init__(self, settings: GatewaySettings) -> None:
        super().__init__(settings)
        creator = create.Creator(self)
        self.create, self.create_piece = creator.create, creator.create_piece
        self.sweep = partial(sweep.sweep, self, creator)

    watch, readmit = watch.watch, watch.readmit
    end_thinking = stop.end_thinking
    stop, fail, erase, undone = stop.stop, stop.fail, stop.erase, stop.undone
    survey, record, collect = record.survey, record.record, pieces.collect
    has_image, image, upload = images.has_image, images.image, images.upload
    page, log = reader.page, reader.log
    queue_depths, workers = workers.queue_depths, workers.workers
    listed, unfinished = lists.listed, unfinished.unfinished
    usage, counters, totals = usage.usage, usage.counters, usage.totals
    take_webhooks, settle_webhook = webhooks.take_webhooks, webhooks.settle_webhook
    take_spans = spans.take_spans
    choose_cell, charge_rate, moves = create.choose_cell, limits.charge_rate, moving.moves
