"""The bus as a worker uses it. Calls block."""

import json
from functools import partial

from tokenwire.bus.lifecycle import pieces
from tokenwire.bus.lifecycle.claim import claim
from tokenwire.bus.log.writer import LogWriter
from tokenwire.bus.messages import WorkerInfo
from tokenwire.bus.placement.workers import heartbeat, place
from tokenwire.bus.server.clients import BlockingClient
from tokenwire.errors import TokenwireError


class WorkerBus(BlockingClient):
    """Claims jobs, appends to their logs and renews their leases."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._writer = LogWriter(self)
        self.append = self._writer.append
        self.claim = partial(claim, self, self._writer)

    heartbeat, place = heartbeat, place
    claim_piece, deliver = pieces.claim, pieces.deliver

    def stop(self, address: str) -> None:
        self.run("lifecycle/stop", address=address)

    def fail(self, address: str, error: TokenwireError) -> None:
        self.run("lifecycle/end", address=address, error=json.dumps(error.fields()), erase=False)

    def workers(self) -> list[WorkerInfo]:
        return [WorkerInfo.parse(*row) for row in self.run("placement/workers")[0]]

    def close(self) -> None:
        self._writer.close()
        self.redis.close()
