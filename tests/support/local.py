"""Runs a worker's model and engine in this process, with no Redis."""

import json
import secrets

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.request import Request
from tokenwire.settings import WorkerSettings
from tokenwire_workers.assembly import ServedModel
from tokenwire_workers.engine.offline import offline_engine


def load(name, **settings):
    defaults = {"device": "cpu", "threads": 2, "max_batch": 8}
    return ServedModel(WorkerSettings(_env_file=None, model=[name], **defaults | settings))


def prepare(model, **options):
    address = keys.address("", secrets.token_hex(4))
    return model.prepare(Claim(address, "fence", 0, Request(**options), None, [], 0))


class Result:
    def __init__(self):
        self.events, self.record, self.finish, self.error = [], {}, None, None

    def take(self, update):
        self.events += map(json.loads, update["events"])
        self.record |= zip(update["record"][::2], update["record"][1::2], strict=True)
        self.finish, self.error = update.get("finish"), update.get("error")

    @property
    def tokens(self):
        return [event for event in self.events if event["type"] == "token"]

    @property
    def ids(self):
        return [token["token_id"] for token in self.tokens]

    @property
    def logprobs(self):
        return [token["logprob"] for token in self.tokens]

    @property
    def text(self):
        tail = json.loads("{" + self.record["tail"] + "}")
        return "".join(token["text"] for token in self.tokens) + tail["text"]


def run(model, *requests):
    """Generate for all `requests` in one batch."""
    generations = [prepare(model, **request) for request in requests]
    return finish(model, *generations)


def finish(model, *generations):
    results = {generation.claim.address: Result() for generation in generations}
    engine = offline_engine(model.decoder, lambda update: results[update["address"]].take(update))
    for generation in generations:
        engine.submit(generation)
    engine.run_until_idle()
    return list(results.values())
