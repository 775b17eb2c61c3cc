"""Continuing a reply, and ending its thinking."""

import asyncio

import pytest

from tokenwire import AsyncClient

REQUEST = {"prompt": "Hello", "ignore_eos": True, "temperature": 1}


def test_a_cut_reply_goes_on_as_it_would_have(system):
    with system.gateway.client() as client:
        whole = [token.token_id for token in client.generate(**REQUEST, seed=5, max_tokens=12)]
        cut = client.generate(**REQUEST, seed=5, max_tokens=4, id="cut", subject="ann")
        list(cut)
        second = cut.continue_()
        assert [token.token_id for token in second if token.token_id is not None] == whole[:8]
        third = second.continue_()
        list(third)
        assert third.token_ids == whole[:12]
        fork = third.continue_(after=3, seed=6, max_tokens=10)
        list(fork)
        assert fork.token_ids[:2] == whole[:2] and fork.token_ids != whole[:12]
        assert client.read(fork.id, subject="ann")["usage"]["completion_tokens"] == 10

        attached = client.attach("cut", subject="ann")
        with pytest.raises(ValueError, match="give its prompt or messages again"):
            attached.continue_()
        again = attached.continue_(**REQUEST, max_tokens=4)
        list(again)
        assert again.token_ids == whole[:8]


def test_a_thought_is_ended(system):
    script = system.script("<think>", *"a" * 500, gated=True)
    thought = len(script.ids) - 499

    async def think():
        messages = [{"role": "user", "content": script.prompt}]
        async with AsyncClient(system.gateway.url) as client:
            stream = client.generate(messages=messages, max_tokens=60, subject="ann")
            script.allow(thought)
            while not stream.reasoning:
                await anext(stream)
            await stream.end_thinking()
            script.allow()
            async for _ in stream:
                pass
            await stream.end_thinking()  # too late, which is no error
            return stream

    stream = asyncio.run(think())
    assert stream.reasoning in ("a", "aa", "aaa") and "aaaaa" in stream.text
