"""Faults that no real server can be made to show, on mocks of their APIs."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.support.cluster import Cluster, wait_for
from tests.support.engines import UpstreamWorker
from tests.support.models import byte_tokenizer
from tests.support.ports import free_port
from tests.support.wire import text_of
from tokenwire.errors import TokenwireError
from tokenwire.request import Request
from tokenwire_workers.text.vocabulary import Vocabulary
from tokenwire_workers.upstream.http import Http
from tokenwire_workers.upstream.llama_server import LlamaServer
from tokenwire_workers.upstream.server import UpstreamCall
from tokenwire_workers.upstream.vllm import Vllm

TOKENIZER = byte_tokenizer()
ODD_EVENTS = {
    "no such id": {"choices": [{"token_ids": [10**9]}]},
    "null id": {"choices": [{"token_ids": [None]}]},
    "odd count": {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": "many"}}},
}


class MockEngine(BaseHTTPRequestHandler):
    """Writes the letter a, unless the prompt names a fault."""

    def do_GET(self):
        server = self.server
        if server.checks_to_fail:
            server.checks_to_fail -= 1
            self.answer(503, {"error": {"message": "the engine is dead"}})
            return
        card = {"id": "m", "root": server.model, "owned_by": "vllm"}
        self.answer(200, {"data": [card | {"max_model_len": server.context}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/detokenize":
            self.answer(200, {"prompt": TOKENIZER.decode(body["tokens"])})
            return
        self.server.prompts.append(prompt := TOKENIZER.decode(body["prompt"]))
        if "poison" in prompt:
            self.server.checks_to_fail = 2
        elif "refuse" in prompt:
            self.answer(400, {"error": {"message": "too odd"}})
        elif "fail" in prompt:
            self.answer(500, {"error": {"message": "a bug"}})
        elif "stumble" in prompt:
            token = {"choices": [{"token_ids": TOKENIZER.encode("a", add_special_tokens=False)}]}
            self.answer(200, token, {"error": {"message": "a slip"}}, form="data: {}\n\n")
        elif prompt.removeprefix("<s>") in ODD_EVENTS:
            self.answer(200, ODD_EVENTS[prompt.removeprefix("<s>")], form="data: {}\n\n")
        elif "stall" in prompt and self.server.prompts.count(prompt) == 1:
            self.rfile.read(1)  # until the caller leaves
        else:
            ids = TOKENIZER.encode("a" * body["max_tokens"], add_special_tokens=False)
            events = [
                {"choices": [{"token_ids": ids, "finish_reason": "length"}]},
                {"choices": [], "usage": {}},
            ]
            self.answer(200, *events, form="data: {}\n\n")

    def answer(self, status, *values, form="{}"):
        self.send_response(status)
        self.end_headers()
        self.wfile.write("".join(form.format(json.dumps(value)) for value in values).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def pool(tmp_path_factory, model_folder):
    with (
        ThreadingHTTPServer(("127.0.0.1", free_port()), MockEngine) as engine,
        Cluster(tmp_path_factory.mktemp("mock"), model_folder()) as pool,
    ):
        engine.model, engine.checks_to_fail, engine.prompts = "first", 0, []
        engine.context = 99
        threading.Thread(target=engine.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{engine.server_port}"
        pool.worker = UpstreamWorker(pool, url, model=pool.model, hang_timeout=3)
        pool.engine, pool.gateway = engine, pool.add_gateway()
        yield pool
        engine.shutdown()


@pytest.fixture
def wire(pool):
    pool.worker.revive()
    with pool.gateway.wire() as wire:
        yield wire
        pool.worker.revive()
        assert text_of(wire.generate(prompt="fine", max_tokens=2)) == "aa"


def calls_for(pool, word):
    return sum(word in prompt for prompt in pool.engine.prompts)


def test_a_refusal_fails_that_request_alone(pool, wire):
    error = wire.generate(prompt="refuse")[-1]["error"]
    assert (error["code"], calls_for(pool, "refuse")) == ("invalid_request", 1)
    assert "too odd" in error["message"]


def test_a_call_that_keeps_failing_on_a_healthy_engine_ends(pool, wire):
    error = wire.generate(prompt="fail")[-1]["error"]
    assert (error["code"], calls_for(pool, "fail")) == ("engine_error", 3)
    assert pool.worker.output.count("a bug") == 2  # at the first failure, and as the reason to end


def test_calls_that_fail_after_a_token_are_logged_once(pool, wire):
    assert text_of(wire.generate(prompt="stumble", max_tokens=3)) == "aaa"
    assert pool.worker.output.count("a slip") == 1


def test_a_request_that_takes_down_three_engines_ends(pool, wire):
    error = wire.generate(prompt="poison")[-1]["error"]
    assert (error["code"], calls_for(pool, "poison")) == ("engine_error", 3)


def test_an_engine_that_answers_but_does_not_decode_counts_as_hung(pool, wire):
    assert text_of(wire.generate(prompt="stall", max_tokens=3)) == "aaa"
    assert "has sent nothing for 3 s" in pool.worker.output


def test_an_engine_that_returns_with_another_model_is_not_used(pool, wire):
    pool.engine.model = "second"
    wait_for(lambda: not pool.worker.is_serving)
    assert pool.worker.output.count("has changed from first") == 1
    pool.engine.model = "first"


def test_an_engine_that_tells_no_context_is_still_watched(pool, wire):
    pool.engine.context = None
    wait_for(lambda: not pool.worker.is_serving)
    assert "tells no context" in pool.worker.output
    pool.engine.context = 99


def test_an_answer_that_cannot_be_used_fails_its_request_and_not_the_step(pool, wire):
    for prompt in ODD_EVENTS:
        wire.send("generate", prompt=prompt)
    ends = [frame for frame in wire.until("done", len(ODD_EVENTS)) if frame["type"] == "done"]
    assert all("keeps failing on this request" in end["error"]["message"] for end in ends)
    assert "Traceback" not in pool.worker.output


def test_a_large_answer_is_read_beside_the_other_calls(pool):
    http, prompt = Http(f"http://127.0.0.1:{pool.engine.server_port}", None), "a" * 2**16
    body = {"tokens": TOKENIZER.encode(prompt, add_special_tokens=False)}
    answer, reader = asyncio.run(
        http.json("/detokenize", body, lambda answer: (answer, threading.current_thread()))
    )
    assert answer == {"prompt": prompt} and reader is not threading.current_thread()


def test_more_biases_than_vllm_survives_are_refused():
    with pytest.raises(TokenwireError, match="logit_bias: may have at most 1000"):
        Vllm(None, "m").check(Request(prompt="a", logit_bias={str(id): 1 for id in range(1001)}))


def test_a_count_that_is_ahead_of_the_tokens_adds_none():
    """Build 8646 of llama-server counts a whole draft at once, also one that it cuts short."""
    ids = TOKENIZER.encode("abcd", add_special_tokens=False)

    async def events(path, body):
        for id, text, count in zip(ids, "abcd", [1, 3, 3, 6], strict=True):
            yield {"tokens": [id], "content": text, "tokens_predicted": count, "stop": False}
        yield {"tokens": [], "content": "", "tokens_predicted": 6, "stop": True}

    async def stream():
        server = LlamaServer(SimpleNamespace(events=events), Vocabulary(TOKENIZER, []), 0)
        call = UpstreamCall(token_ids=ids, max_tokens=6, sampling={"repetition_penalty": 1}, seed=0)
        return [token.token_id async for output in server.stream(call) for token in output.tokens]

    assert asyncio.run(stream()) == ids
