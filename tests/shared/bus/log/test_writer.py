"""The append on a real Redis: what its short path keeps, and how a batch is written again."""

import asyncio
import json

from tokenwire.bus import keys
from tokenwire.bus.gateway import GatewayBus
from tokenwire.bus.log.entries import crc_with, entries_of
from tokenwire.protocol import Frame, encode
from tokenwire.request import Request
from tokenwire.settings import GatewaySettings


def claimed(cluster, ids):
    addresses = [keys.address("", id) for id in ids]

    async def create():
        bus = GatewayBus(GatewaySettings(redis_url=cluster.redis.url))
        for address in addresses:
            await bus.create("model", {address: Request(prompt="x")}, "digest", "run")
        await bus.close()

    asyncio.run(create())
    for address in addresses:
        assert cluster.bus.claim(address, "fence", "worker", "weights")
    return addresses


def token(address, seq, held=None):
    event = encode("token", id=keys.id_of(address), seq=seq, text=str(seq))
    record = [] if held is None else ["tail", f'"text":"{held}"']
    update = {"address": address, "fence": "fence", "after": seq - 1}
    return update | {"events": [event], "tokens": 1, "record": record}


def texts(cluster, address):
    entries = entries_of(address, cluster.redis.client.xrange(keys.LOG + address))
    return [json.loads(entry.event)["text"] for entry in entries[1:]]


def test_held_text_takes_the_short_path_and_still_reaches_done(cluster):
    [address] = claimed(cluster, ["held"])
    for update in (token(address, 1), token(address, 2, held="a"), token(address, 2, held="a")):
        assert cluster.bus.append([update]) == ["running"]
    assert cluster.bus.append([token(address, 3, held="b")]) == ["running"]
    record = cluster.record("held")
    assert record["tail"] == '"text":"b"'
    assert int(record["seq"]) < 3  # only the long path counts in the record

    cluster.bus.stop(address)
    assert cluster.bus.append([token(address, 4, held="c")]) == ["user_stopped"]
    assert texts(cluster, address) == ["1", "2", "3", "4", "c"]


def test_a_batch_of_short_logs_is_written_again_together(cluster):
    client = cluster.redis.client
    addresses = claimed(cluster, [f"n{number}" for number in range(20)])
    cluster.bus.append([token(address, 1) for address in addresses])
    earlier = {address: client.dump(keys.LOG + address) for address in addresses[1:]}
    cluster.bus.append([token(address, 2) for address in addresses])
    for address, log in earlier.items():
        client.restore(keys.LOG + address, 0, log, replace=True)
    client.delete(keys.LOG + addresses.pop(5))

    client.config_resetstat()
    updates = [token(keys.address("", f"n{number}"), 3) for number in range(20)]
    assert cluster.bus.append(updates) == ["running"] * 5 + ["error"] + ["running"] * 14
    assert client.info("commandstats")["cmdstat_mget"]["calls"] == 2  # one in each append
    assert [texts(cluster, address) for address in addresses] == [["1", "2", "3"]] * 19


def test_a_prompts_scores_are_not_parsed_for_their_text():
    assert crc_with(Frame.of("prompt_scores", "no JSON"), 7) == 7
