"""Which of llama-server's slots a call gets, and how much of its cache the call may use."""

from tokenwire.bus import keys
from tokenwire_workers.upstream.server import UpstreamCall
from tokenwire_workers.upstream.slots import Slots
from tokenwire_workers.upstream.vllm import Vllm

PROMPT = list(range(100))


def call_of(key, reply, token_ids=PROMPT):
    tenant = keys.tenant_of(keys.address(key, reply))
    return UpstreamCall(
        token_ids=token_ids, max_tokens=1, sampling={}, seed=0, tenant=tenant, reply=reply
    )


def slots_of(count):
    slots = Slots()
    slots.resize(count)
    return slots


def run(slots, call, is_computed=True):
    with slots.take(call) as (slot, placed):
        if is_computed:
            slot.holds(placed, call.token_ids)
    return placed.slot, placed.reusable


def test_a_key_finds_its_own_prefix_and_never_anothers():
    slots = slots_of(3)
    assert run(slots, call_of("a", "1")) == (0, 0)
    assert run(slots, call_of("b", "2")) == (1, 0)
    assert run(slots, call_of("a:user", "3", [*PROMPT[:80], 0, 0])) == (0, 80)
    assert run(slots, call_of("b", "4", [0, 1, *[7] * 98])) == (2, 0)  # another chat
    assert run(slots, call_of("b", "5")) == (1, 100)


def test_a_call_that_never_ran_gives_its_key_no_right_to_the_slots_cache():
    slots = slots_of(1)
    run(slots, call_of("a", "1"))
    run(slots, call_of("b", "2"), is_computed=False)
    assert run(slots, call_of("b", "3")) == (0, 0)


def test_a_repair_has_its_replys_slot_and_another_reply_a_free_one():
    slots, first = slots_of(2), call_of("a", "1")
    with slots.take(first) as (slot, _):
        slot.holds(first, PROMPT)
        assert run(slots, first) == (0, 100)
        assert run(slots, call_of("a", "2")) == (1, 0)


def test_without_keys_the_server_chooses():
    assert run(slots_of(2), call_of("", "1")) == (None, None)


def test_vllm_gets_a_salt_for_each_key():
    salts = [Vllm(None, "m")._body(call_of(key, "1"))["cache_salt"] for key in ("a", "a:user", "b")]
    assert salts[0] == salts[1] != salts[2]
