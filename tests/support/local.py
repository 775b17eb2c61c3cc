"""Drives a worker's model in this process, a step at a time, with no Redis."""

import json
import secrets

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.request import Request
from tokenwire.settings import WorkerSettings
from tokenwire_workers.assembly import Model


def load(name, **settings):
    defaults = {"device": "cpu", "threads": 2, "max_batch": 8}
    return Model(WorkerSettings(_env_file=None, model=[name], **defaults | settings))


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
    results = {prepare(model, **request): Result() for request in requests}
    running = list(results)
    while running:
        model.decoder.step(running)
        for reply in list(running):
            results[reply].take(reply.take_update())
            if results[reply].finish:
                model.decoder.forget(reply)
                running.remove(reply)
    return list(results.values())
