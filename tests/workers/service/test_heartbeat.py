"""A worker never stays up without its heartbeat."""

import os
from queue import SimpleQueue
from unittest.mock import Mock

from tokenwire_workers.service.heartbeat import Heartbeat


def test_a_heartbeat_that_fails_ends_the_process_and_says_why(monkeypatch, caplog):
    statuses, bus = SimpleQueue(), Mock()
    monkeypatch.setattr(os, "_exit", statuses.put)
    bus.heartbeat.side_effect = [ConnectionError("an outage"), ValueError("a bug")]
    Heartbeat(Mock(info=Mock(kind="generate"), claims={"generate": {}}, bus=bus)).start()
    assert statuses.get(timeout=60) == 1
    assert bus.heartbeat.call_count == 2  # it outlasts a failure of Redis
    assert "the heartbeat has failed; exiting" in caplog.text
    assert "ValueError: a bug" in caplog.text
