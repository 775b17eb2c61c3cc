"""A step is published while the next is computed."""

import threading
from queue import SimpleQueue

from tests.support.cluster import wait_for
from tests.workers.engine.test_loop import Repeater, generation
from tokenwire_workers.engine.loop import Engine


class Bus:
    """Answers each batch only when the test does."""

    def __init__(self, decoder, *generations):
        self.sent, self.answers = SimpleQueue(), SimpleQueue()
        self.engine = Engine(decoder, self._publish, overlap=True)
        self.outcomes = [self.engine.submit(each) for each in generations]
        self.thread = threading.Thread(target=self.engine.run_until_idle, daemon=True)
        self.thread.start()

    def _publish(self, updates):
        self.sent.put([(update["after"], update["tokens"]) for update in updates])
        return self.answers.get()

    def expect(self, *updates):
        assert self.sent.get(timeout=60) == list(updates)

    def assert_ends(self):
        self.thread.join(60)
        assert self.sent.empty() and not self.thread.is_alive()


def test_one_batch_is_in_flight_and_what_is_computed_after_a_stop_is_dropped():
    decoder = Repeater()
    bus = Bus(decoder, generation("a", 9))
    for step in (0, 1):
        bus.expect((step, 1))
        wait_for(lambda step=step: len(decoder.batches) == step + 2)
        assert bus.sent.empty()
        bus.answers.put(["user_stopped" if step else "running"])
    bus.assert_ends()
    assert (len(decoder.batches), bus.outcomes[0].result(0)) == (3, "user_stopped")


def test_a_finished_reply_leaves_the_batch_at_once_and_its_task_when_it_is_written():
    decoder = Repeater()
    bus = Bus(decoder, generation("a", 1), generation("b", 2))
    bus.expect((0, 1), (0, 1))
    wait_for(lambda: decoder.batches == ["ab", "b"])
    assert not bus.outcomes[0].done()
    bus.answers.put(["max_length", "running"])
    assert bus.outcomes[0].result(60) == "max_length"
    bus.expect((1, 1))
    bus.answers.put(["max_length"])
    bus.assert_ends()


class Prefiller(Repeater):
    def step(self, generations):
        self.in_step = generations
        self.batches.append("prompt")


def test_a_prompt_hears_of_its_stop_before_its_next_chunk():
    decoder = Prefiller()
    bus = Bus(decoder, generation("a", 9))
    bus.expect((0, 0))
    bus.answers.put(["user_stopped"])
    bus.assert_ends()
    assert decoder.batches == ["prompt"]


class Partial(Repeater):
    """Computes only for the first generation."""

    def step(self, generations):
        super().step(generations[:1])


def test_nothing_is_sent_for_one_that_only_waits(monkeypatch):
    monkeypatch.setattr("tokenwire_workers.engine.loop._POLL_INTERVAL", float("inf"))
    bus = Bus(Partial(), generation("a", 2), generation("b", 1))
    bus.expect((0, 1))
    bus.answers.put(["running"])
    for update in [(1, 1), (0, 1)]:
        bus.expect(update)
        bus.answers.put(["max_length"])
    bus.assert_ends()
