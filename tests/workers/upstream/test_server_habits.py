"""What only some builds and settings of a server do, on mocks of their answers."""

import asyncio
import json
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from tests.support.checking import begin, parts
from tests.support.continuing import claim_for
from tests.support.families import pipeline_for
from tests.support.http import ask
from tests.support.local import finish
from tests.support.models import EOS, byte_tokenizer
from tokenwire.errors import TokenwireError, invalid
from tokenwire_workers.upstream import continuation
from tokenwire_workers.upstream.decoder import UpstreamDecoder
from tokenwire_workers.upstream.http import EngineFailure
from tokenwire_workers.upstream.llama_server import LlamaServer
from tokenwire_workers.upstream.server import UpstreamCall
from tokenwire_workers.upstream.vllm import Vllm

TOKENIZER = byte_tokenizer("{% for m in messages %}{{ m.content }}{% endfor %}<think>")
DEFAULTS = {"temperature": 1, "top_p": 1, "top_k": 0}
NO_BIAS = (
    "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding."
)


class SpeculatingVllm:
    """Counts up from 0 to 9 where it may. Its first call finds 2 tokens cached, and the rest 3."""

    def __init__(self):
        self.calls = []

    async def events(self, path, body):
        self.calls.append(body)
        if body["logit_bias"]:
            raise invalid(f"the upstream engine refused the request: {NO_BIAS}")
        begun = len(body["prompt"])
        for at in range(begun, begun + body["max_tokens"]):
            (token,) = TOKENIZER.encode(str(at % 10), add_special_tokens=False)
            last = "length" if at + 1 == begun + body["max_tokens"] else None
            ids = (body["allowed_token_ids"] or [token])[:1]
            yield {"choices": [{"token_ids": ids, "finish_reason": last}]}
        details = {"cached_tokens": 2 if len(self.calls) == 1 else 3}
        yield {"choices": [], "usage": {"prompt_tokens_details": details}}


def follow(outputs, tell):
    async def run():
        try:
            async for output in outputs:
                tell(output)
            tell(None)
        except TokenwireError as refusal:
            tell(refusal)

    asyncio.run(run())
    return Future()


@pytest.fixture(scope="module")
def pipeline():
    return pipeline_for(TOKENIZER)


@pytest.fixture
def vllm(pipeline):
    http = SpeculatingVllm()
    client = SimpleNamespace(server=Vllm(http, "m"), available=True, start=follow)
    model = SimpleNamespace(decoder=UpstreamDecoder(client, DEFAULTS))

    def generate(*earlier, **options):
        generation = begin(pipeline, claim_for(*earlier, **{"max_tokens": 9} | options), [EOS])
        model.decoder.restore_counters(generation)
        generation.start("weights")
        return finish(model, generation)[0]

    generate(prompt="trial", max_tokens=1)
    http.calls.clear()
    return SimpleNamespace(generate=generate, calls=http.calls)


@pytest.mark.parametrize(("penalty", "second_prompt"), [(0, 4), (1, 3)])
def test_cached_tokens_are_known_though_a_stop_string_cuts_the_call(vllm, penalty, second_prompt):
    reply = vllm.generate(prompt="Hi", stop="6", presence_penalty=penalty)
    assert (reply.text, reply.record["cached_tokens"]) == ("345", 2)
    assert [len(call["prompt"]) for call in vllm.calls] == [3, second_prompt]


def test_a_plain_reply_is_still_one_call(vllm):
    assert vllm.generate(prompt="Hi").record["cached_tokens"] == 2
    assert len(vllm.calls) == 1


def test_a_repair_needs_no_ban_where_vllm_speculates(vllm, monkeypatch):
    monkeypatch.setattr(continuation, "MOST_LISTED_TOKENS", 4)  # so that it would rather ban
    reply = vllm.generate(prompt="Hi", regex="[a-z]{3}")
    assert (reply.text, reply.finish) == ("aaa", "eos_token")
    assert sum(bool(call["logit_bias"]) for call in vllm.calls) == 1
    assert NO_BIAS in vllm.generate(prompt="Hi", logit_bias={"5": 1}).error


def test_a_budget_and_a_continuation_on_an_engine(vllm):
    asked = {"messages": ask("Hi"), "thinking_budget": 3, "json_schema": {"const": [1]}}
    reply = vllm.generate(**asked, max_tokens=30)
    thought, text, _ = parts(reply)
    assert (len(thought), json.loads(text), reply.finish) == (3, [1], "eos_token")
    assert vllm.generate(reply, 2, **asked, max_tokens=30).ids == reply.ids
    with pytest.raises(TokenwireError, match=r"continue_from: .*presence_penalty"):
        vllm.generate(reply, 2, **asked, presence_penalty=1)


@pytest.mark.parametrize(
    "words",
    [
        "Failed to parse input at pos 0",
        "output that does not match the expected Content-only format",
    ],
)
def test_llama_servers_words_for_a_text_that_is_not_utf8(pipeline, words):
    async def events(path, body):
        raise EngineFailure(f"answers {path} with 500: {words}")
        yield

    async def answer(path, body, read):
        return ((200, -0.5),)

    server = LlamaServer(SimpleNamespace(events=events, json=answer), pipeline.vocabulary, 256)
    sampling = DEFAULTS | {"repetition_penalty": 1}
    news = []
    follow(
        server.stream(UpstreamCall(token_ids=[5], max_tokens=3, sampling=sampling, seed=0)),
        news.append,
    )
    assert [token.token_id for token in news[0].tokens] == [200]


def test_llama_server_forks_a_sampled_reply_but_cannot_continue_it(pipeline, vllm):
    earlier = vllm.generate(prompt="Hi", seed=5)
    client = SimpleNamespace(server=LlamaServer(None, pipeline.vocabulary, 256))

    def take_up(**options):
        generation = begin(pipeline, claim_for(earlier, 3, prompt="Hi", **options), [EOS])
        UpstreamDecoder(client, DEFAULTS).restore_counters(generation)

    take_up(seed=1)
    take_up(seed=5, temperature=0)
    with pytest.raises(TokenwireError, match=r"continue_from: .*give another seed"):
        take_up(seed=5)
