"""States of the first release that its snapshot lacks, set by hand as its scripts set them."""

import json
from functools import partial
from pathlib import Path

import pytest

from tests.promises.snapshot import records_of, restore
from tests.support.cluster import Cluster
from tests.support.stand_ins import HandPool
from tokenwire.bus import keys
from tokenwire.bus.messages import MAX_STRIKES

STORED = Path(__file__).with_name("releases") / "1225521/stored/redis.json"


@pytest.fixture
def by_hand(tmp_path):
    """A release's Redis with no process on it, and the reply that was paused there."""
    snapshot = json.loads(STORED.read_text())
    with Cluster(tmp_path, None) as cluster:
        restore(cluster.redis.client, snapshot)
        pool = HandPool(cluster)
        pool.claim = partial(cluster.bus.claim, fence="fence", worker="worker")
        ((pool.address, pool.record),) = [
            each for each in records_of(snapshot).items() if each[1]["state"] == "paused"
        ]
        pool.redis.hset(keys.RECORD + pool.address, "unwatched", "run")  # however slow we are
        yield pool
        pool.close()


def test_only_the_weights_that_began_a_releases_reply_continue_it(by_hand):
    by_hand.run(by_hand.bus.readmit(by_hand.address))
    assert by_hand.claim(by_hand.address, weights="other") is None
    assert by_hand.claim(by_hand.address, weights=by_hand.record["weights"])


@pytest.mark.parametrize(("on_trial", "state"), [(0, "queued"), (1, "done")])
def test_a_releases_strikes_and_trial_still_count(by_hand, on_trial, state):
    """The snapshot has no lost worker, so these are set as the release's scripts set them."""
    record = keys.RECORD + by_hand.address
    lost = {"state": "running", "fence": "old", "strikes": MAX_STRIKES - 1, "on_trial": on_trial}
    by_hand.redis.hset(record, mapping=lost)
    by_hand.redis.zadd(keys.DUE, {by_hand.address: 0})
    by_hand.redis.hset(keys.SWEEP, mapping={"ran": 2**45, "grace": 0})
    by_hand.run(by_hand.bus.sweep())
    assert by_hand.redis.hget(record, "state") == state
    if state == "queued":
        assert by_hand.claim(by_hand.address, weights=by_hand.record["weights"]).needs_isolation


def test_a_releases_group_still_closes_with_its_last_choice(by_hand):
    """Set as the release's create.lua set them for a call with several choices."""
    group = keys.address("", "call")
    by_hand.redis.hset(keys.GROUP + group, mapping={"size": 2, "open": 1})
    by_hand.redis.hset(keys.RECORD + by_hand.address, "group", group)
    assert by_hand.run(by_hand.bus.stop(by_hand.address)) == "done"
    assert by_hand.redis.hget(keys.GROUP + group, "open") == "0"
    assert by_hand.redis.pttl(keys.GROUP + group) > 0
