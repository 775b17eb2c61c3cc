"""The same tests against each real server: two engines, each with a worker of its own."""

import asyncio
import json
import re
import secrets
import signal

import jsonschema
import pytest
import torch
from transformers import AutoConfig, AutoTokenizer

from tests.support.cluster import Cluster, wait_for
from tests.support.engines import CONTEXT, KEY, SLOTS, Engine, LlamaServer, UpstreamWorker, Vllm
from tests.support.gguf_file import save_gguf
from tests.support.http import ask
from tests.support.models import load_stock
from tests.support.ports import free_port
from tests.support.teams import complete
from tests.support.tools import need
from tests.support.wire import ids_of, seqs_of, text_of
from tokenwire.errors import SetupError
from tokenwire.settings import DEFAULT_MODEL, WorkerSettings
from tokenwire_workers.loading.metadata import ModelMetadata
from tokenwire_workers.text.vocabulary import Vocabulary
from tokenwire_workers.upstream import llama_server
from tokenwire_workers.upstream.client import UpstreamClient
from tokenwire_workers.upstream.http import EngineFailure, Http

pytestmark = [pytest.mark.timeout(1200), pytest.mark.needs(DEFAULT_MODEL)]

FOXES = "🦊" * 5
SIGHTS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "population": {"type": "integer", "minimum": 0, "maximum": 10**8},
        "sights": {"type": "array", "items": {"type": "string", "minLength": 10, "maxLength": 20}, "minItems": 4, "maxItems": 4},
    },
    "required": ["city", "population", "sights"],
    "additionalProperties": False,
}  # fmt: skip
PARIS = ask("Describe Paris as one line of JSON with the keys city, population and sights.")
KINDS = {
    "plain": {"prompt": "Once upon a time", "max_tokens": 48, "ignore_eos": True},
    "schema": {"messages": PARIS, "json_schema": SIGHTS},
    "call": {"messages": PARIS, "tools": [{"function": {"name": "guide", "parameters": SIGHTS}}], "tool_choice": {"function": {"name": "guide"}}},
}  # fmt: skip


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(DEFAULT_MODEL)


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory):
    need("llama-server")
    return save_gguf(DEFAULT_MODEL, tmp_path_factory.mktemp("gguf") / "smol.gguf")


@pytest.fixture(scope="module", params=[LlamaServer, Vllm], ids=lambda kind: kind.name)
def _standing_pool(request, tmp_path_factory):
    kind, folder = request.param, tmp_path_factory.mktemp("upstream")
    need(kind.name)
    model = [request.getfixturevalue("gguf_file")] if kind is LlamaServer else []
    with Cluster(folder, DEFAULT_MODEL) as pool:
        pool.engines = [kind(folder, *model) for _ in range(2)]
        pool.processes += pool.engines
        pool.gateway = pool.add_gateway()
        pool.workers = [UpstreamWorker(pool, each.wait_until_up().url) for each in pool.engines]
        yield pool


@pytest.fixture
def pool(_standing_pool):
    for process in (*_standing_pool.engines, *_standing_pool.workers):
        process.revive()
    yield _standing_pool
    for worker in _standing_pool.workers:
        assert "Traceback" not in worker.output
        assert KEY not in worker.output


@pytest.fixture
def wire(pool):
    with pool.gateway.wire() as wire:
        yield wire


@pytest.fixture(scope="module")
def small(tmp_path_factory, gguf_file):
    """A llama-server that speculates, and whose four slots share a context of 256."""
    options = ["--ctx-size", "256", "--spec-type", "ngram-simple"]
    options += ["--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "8"]
    with Cluster(tmp_path_factory.mktemp("small"), DEFAULT_MODEL) as pool:
        pool.engine = LlamaServer(pool.folder, gguf_file, options=options)
        pool.processes.append(pool.engine)
        pool.gateway = pool.add_gateway()
        pool.worker = UpstreamWorker(pool, pool.engine.wait_until_up().url).revive()
        yield pool


def assert_logprobs_are_the_models(prompt_ids, frames):
    tokens = [frame for frame in frames if frame["type"] == "token"]
    ids = torch.tensor([prompt_ids + ids_of(frames)])
    rows = load_stock(DEFAULT_MODEL)(ids).logits[0, len(prompt_ids) - 1 : -1].log_softmax(-1)
    for token, row in zip(tokens, rows, strict=True):
        assert token["logprob"] == pytest.approx(row[token["token_id"]].item(), abs=0.05)
        top = [each["logprob"] for each in token["top_logprobs"]]
        assert top == pytest.approx(row.topk(3).values.tolist(), abs=0.05)


def connect(pool, folder, names):
    """With a tokenizer that has other names for some tokens, and a token that its model lacks."""
    AutoConfig.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.add_tokens("<image>", special_tokens=True)
    tokenizer.chat_template += "{# <image> #}"
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer.json"
    file.write_text(re.sub(r"<[\w|]+>", lambda m: names.get(m[0], m[0]), file.read_text()))
    settings = WorkerSettings(_env_file=None, upstream=pool.engines[0].url, upstream_api_key=KEY)
    UpstreamClient(settings, ModelMetadata(str(folder)))._watcher.cancel()


def side_of(pool, id):
    """Which of the two workers, and so which engine, has a generation."""
    return [worker.name for worker in pool.workers].index(pool.gateway.generation(id)["worker"])


def test_slots_and_context_are_the_servers(pool):
    info, is_llama = pool.info(pool.workers[0]), isinstance(pool.engines[0], LlamaServer)
    assert info.backend == pool.engines[0].name
    assert (info.slots, info.context) == ((SLOTS, CONTEXT - 1) if is_llama else (128, CONTEXT))
    assert info.weights == pool.info(pool.workers[1]).weights


@pytest.mark.parametrize(
    ("prompt", "count"),
    [("The capital of France is", 12), (FOXES, 12), (FOXES, 5), ("你好，世界。你好，世界。你", 9)],  # noqa: RUF001
    ids=["words", "emoji", "cut inside an emoji", "Chinese"],
)
def test_greedy_ids_and_text_are_the_servers_own(pool, wire, tokenizer, prompt, count):
    prompt_ids = tokenizer.encode(prompt)
    frames = wire.generate(prompt=prompt, max_tokens=count, temperature=0)
    ids, text = pool.engines[0].greedy(prompt_ids, count)
    assert ids_of(frames) == ids
    assert text_of(frames).rstrip("\ufffd") == text.rstrip("\ufffd")
    usage = frames[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt_ids), len(ids))


def test_a_reply_that_was_left_inside_a_character_goes_on(wire, tokenizer):
    ids = tokenizer.encode(FOXES + "🦊" * 2)
    assert ids_of(wire.generate(prompt=ids[:-5], max_tokens=5, temperature=0)) == ids[-5:]


@pytest.mark.parametrize("prompt", ["The capital of France is", FOXES], ids=["words", "emoji"])
def test_logprobs_are_the_models(wire, tokenizer, prompt):
    frames = wire.generate(prompt=prompt, max_tokens=6, temperature=0, top_logprobs=3)
    assert len(ids_of(frames)) == 6
    assert_logprobs_are_the_models(tokenizer.encode(prompt), frames)


def test_a_prompts_logprobs_are_given_or_refused_by_name(pool, wire):
    frames = wire.generate(prompt="One two three four", max_tokens=1, echo=True, logprobs=True)
    if isinstance(pool.engines[0], LlamaServer):
        assert frames[-1]["error"]["param"] == "echo"
    else:
        (scores,) = [frame["scores"] for frame in frames if frame["type"] == "prompt_scores"]
        assert scores[0]["logprob"] is None
        assert scores[1]["logprob"] < scores[3]["logprob"] < 0


def test_cached_tokens_are_reported(pool, wire):
    prompt = f"{secrets.token_hex(4)} " + "word " * 140
    # Of three, two meet on one engine.
    usages = [wire.generate(prompt=prompt, max_tokens=2)[-1]["usage"] for _ in range(3)]
    assert usages[0]["cached_tokens"] < 8
    assert 128 <= max(usage["cached_tokens"] for usage in usages) <= usages[0]["prompt_tokens"]


def test_a_key_learns_nothing_of_anothers_prompts_from_its_usage(pool):
    gateway = pool.add_gateway(api_keys="first:first-key,second:second-key")
    opening = f"{secrets.token_hex(4)} " + "word " * 40
    secret = opening + "The password is " + "swordfish " * 50

    def cached(key, prompt):
        usage = complete(gateway, key, prompt).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]

    # Of three, two meet on one engine.
    assert max(cached("first-key", secret)[0] for _ in range(3)) >= 128
    count, own = cached("second-key", opening)
    assert count == 0
    assert cached("second-key", secret)[0] <= own
    gateway.kill()


def test_options_reach_the_engine(wire, tokenizer):
    def reply(**options):
        return wire.generate(**{"prompt": "1, 2, 3, 4,", "max_tokens": 6} | options)

    greedy, eos = reply(temperature=0), tokenizer.eos_token_id
    assert text_of(greedy) == " 5, 6,"
    for narrowing in ({"top_k": 1}, {"top_p": 0}, {"top_p": 0.001}, {"min_p": 1}):
        assert ids_of(reply(temperature=2, **narrowing)) == ids_of(greedy), narrowing
    wild = [ids_of(reply(temperature=2, seed=seed)) for seed in (2**64 - 1, 2**64 - 1, 2)]
    assert wild[0] == wild[1] != wild[2]
    assert ids_of(reply(temperature=0, repetition_penalty=100)) != ids_of(greedy)
    stopped = reply(temperature=0, stop=" 6")
    assert (text_of(stopped), stopped[-1]["finish_reason"]) == (" 5,", "stop_sequence")
    assert reply(logit_bias={str(eos): 100})[-1]["finish_reason"] == "eos_token"
    assert ids_of(reply(logit_bias={str(eos): 100}, ignore_eos=True, max_tokens=3)) == [eos] * 3


def test_a_bias_holds_for_a_token_that_is_no_text(wire, tokenizer):
    last_byte = tokenizer.encode("🦊")[-1]
    frames = wire.generate(prompt="a", max_tokens=2, logit_bias={str(last_byte): 100})
    assert ids_of(frames) == [last_byte] * 2


def test_a_pattern_holds_where_thousands_of_tokens_fit_and_the_model_wants_none(wire):
    frames = wire.generate(prompt="1, 2, 3, 4,", regex="[a-z]{12}", temperature=0, logprobs=True)
    assert text_of(frames).isalpha() and len(text_of(frames)) == 12
    assert all(frame["logprob"] <= 0 for frame in frames if frame["type"] == "token")


def test_a_mild_penalty_leaves_a_repair_the_tokens_of_the_prompt(wire, tokenizer):
    prompt = "The Louvre is in Paris. The capital of France is"
    (unfit,) = tokenizer.encode(" the")
    options = {"logit_bias": {str(unfit): 100}, "repetition_penalty": 1.05}
    frames = wire.generate(prompt=prompt, regex=" (Paris|Oslo)", temperature=0, **options)
    assert ids_of(frames)[:1] == tokenizer.encode(" Paris")


def test_a_repair_holds_at_the_highest_temperature(pool, wire):
    highest = 100 if isinstance(pool.engines[0], LlamaServer) else 2
    frames = wire.generate(prompt="a", regex="[01]{4}", temperature=highest, top_k=0, seed=1)
    assert frames[-1]["finish_reason"] == "eos_token"
    assert re.fullmatch("[01]{4}", text_of(frames))


@pytest.mark.parametrize("how", ["stop", "detach"])
def test_a_stop_or_a_pause_leaves_the_engine_idle(pool, wire, how):
    id = secrets.token_hex(4)
    for engine in pool.engines:
        engine.tokens_of_last_call()
    wire.send("generate", id=id, prompt="Once upon a time", max_tokens=900, ignore_eos=True)
    frames = wire.until("token", 3)
    engine = pool.engines[side_of(pool, id)]
    wire.send(how, id=id)
    wait_for(lambda: pool.gateway.generation(id)["state"] != "running")
    wait_for(engine.is_idle)
    logged = pool.gateway.generation(id)["usage"]["completion_tokens"]
    assert logged <= engine.tokens_of_last_call() < 900
    if how == "detach":
        with pool.gateway.wire() as other:
            other.send("attach", id=id, after=frames[-1]["seq"])
            frames += other.until("token", logged)
            other.send("stop", id=id)
            frames += other.until("done")
        assert seqs_of(frames) == list(range(len(seqs_of(frames))))


@pytest.mark.parametrize("victim", ["workers", "engines"])
@pytest.mark.parametrize(("kind", "tokens"), [("plain", 2), ("schema", 6), ("call", 20)])
def test_a_reply_finishes_on_the_other_side_when_its_own_is_killed(
    pool, wire, victim, kind, tokens
):
    id = f"{victim}-{kind}"
    wire.send("generate", id=id, seed=1, temperature=0.7, **KINDS[kind])
    frames = wire.until("token")
    side = side_of(pool, id)  # asked early, so that the kill follows its token at once
    frames += wire.until("token", tokens - 1)
    getattr(pool, victim)[side].kill()
    frames += wire.until("done")
    assert side_of(pool, id) != side
    assert seqs_of(frames) == list(range(len(seqs_of(frames))))
    assert "error" not in frames[-1]
    if kind == "plain":
        assert len(ids_of(frames)) == 48
    elif kind == "schema":
        jsonschema.validate(json.loads(text_of(frames)), SIGHTS)
    else:
        (call,) = pool.gateway.generation(id)["tool_calls"]
        assert call["function"]["name"] == "guide"
        jsonschema.validate(json.loads(call["function"]["arguments"]), SIGHTS)
    if victim == "engines":
        wait_for(lambda: not pool.workers[side].is_serving)
        assert pool.workers[side].exit_code is None


def test_a_hung_engine_costs_a_move_and_its_worker_rejoins(pool, wire):
    wire.send("generate", id="hung", prompt="Once upon a time", max_tokens=48, ignore_eos=True)
    frames = wire.until("token")
    side = side_of(pool, "hung")
    pool.engines[side].signal(signal.SIGSTOP)
    assert len(ids_of(frames + wire.until("done"))) == 48
    assert side_of(pool, "hung") != side
    assert "doesn't answer" in pool.workers[side].output
    pool.engines[side].revive()
    wait_for(lambda: pool.workers[side].is_serving)


def test_a_wrong_url_key_or_tokenizer_is_one_line(pool, model_folder):
    url = pool.engines[0].url
    workers = {
        "can't be reached": UpstreamWorker(pool, f"http://127.0.0.1:{free_port()}"),
        "is neither vLLM nor llama-server: it calls itself 'tokenwire'": UpstreamWorker(pool, pool.gateway.url),
        "refuses the key; set TOKENWIRE_UPSTREAM_API_KEY": UpstreamWorker(pool, f"{url}/v1/", upstream_api_key="wrong"),
        "has another tokenizer than --model": UpstreamWorker(pool, url, model=model_folder()),
    }  # fmt: skip
    for message, worker in workers.items():
        assert worker.wait() == 2
        (line,) = worker.output.splitlines()
        assert line.startswith("tokenwire: --upstream: the server at http://127.0.0.1:")
        assert message in line


def test_https_to_a_server_without_it_says_so(pool, monkeypatch):
    monkeypatch.setattr("tokenwire_workers.upstream.http._CONNECT_SECONDS", 0.2)
    http = Http(pool.engines[0].url.replace("http", "https"), KEY)
    with pytest.raises(EngineFailure, match=r"can't be reached: .*plain HTTP, write http://"):
        asyncio.run(http.json("/health"))


def test_a_token_of_the_template_must_agree(pool, tmp_path):
    with pytest.raises(SetupError, match=re.escape("doesn't read id 3 as '<|im_start|>'")):
        connect(pool, tmp_path, {"<|im_start|>": "<repo_name>", "<repo_name>": "<|im_start|>"})


def test_other_added_tokens_may_differ_and_a_named_one_is_warned_of(pool, tmp_path, caplog):
    connect(pool, tmp_path, {"<repo_name>": "<unused0>", "<gh_stars>": "<fim_prefix>"})
    assert re.search("chats are not affected.* id 7 as '<fim_prefix>'", caplog.text)
    assert "chats are not affected" not in pool.workers[0].output


@pytest.mark.needs("llama-server")
def test_a_router_of_several_models_is_refused_by_name(tmp_path, tokenizer):
    vocabulary = Vocabulary(tokenizer, [])
    router = Engine(tmp_path, ["llama-server", "--models-dir", str(tmp_path)])
    try:
        server = llama_server.LlamaServer(Http(router.wait_until_up().url, KEY), vocabulary, 0)
        with pytest.raises(EngineFailure, match="is a router for several models"):
            asyncio.run(server.describe())
    finally:
        router.kill()


@pytest.mark.parametrize(
    ("prompt", "options", "reply"),
    [
        ("One two three four five six. " * 3 + "One", {"max_tokens": 6}, " two three four five six."),
        ("a 🙂 b 🎉 c é " * 4 + "a", {"max_tokens": 7}, " 🙂 b 🎉 c é"),
        ("One two three four five six. " * 3 + "One", {"regex": " two three fourteen"}, " two three fourteen"),
    ],
    ids=["words", "emoji", "repair"],
)  # fmt: skip
def test_tokens_that_were_drafted_are_the_models(small, tokenizer, prompt, options, reply):
    with small.gateway.wire() as wire:
        plain = wire.generate(prompt=prompt, temperature=0, **options)
        scored = wire.generate(prompt=prompt, temperature=0, top_logprobs=3, **options)
    assert text_of(plain) == text_of(scored) == reply
    assert_logprobs_are_the_models(tokenizer.encode(prompt), scored)
    if "regex" not in options:  # the engine logs this only for a call that it finishes
        wait_for(lambda: "draft acceptance" in small.engine.output)


def test_replies_that_overflow_a_shared_context_take_turns(small):
    with small.gateway.wire() as wire:
        for first in range(1000, 1400, 100):
            prompt = list(range(first, first + 62))
            wire.send("generate", id=f"long-{first}", prompt=prompt, max_tokens=8, ignore_eos=True)
        ends = [frame for frame in wire.until("done", 4) if frame["type"] == "done"]
    assert [end["usage"]["completion_tokens"] for end in ends] == [8] * 4
    assert small.worker.output.count("give llama-server --parallel") == 1


def test_thinking_is_ended_by_a_budget_and_by_a_command(pool, wire):
    begun = {"role": "assistant", "content": "<think>Let me list the rivers of Europe:"}
    asked = {"messages": [*ask("Name a river."), begun], "continue_final_message": True}
    asked |= {"temperature": 0, "ignore_eos": True}
    frames = wire.generate(**asked, thinking_budget=4, max_tokens=12)
    assert sum("reasoning" in frame for frame in frames) == 4
    assert text_of(frames)

    wire.send("generate", id="hurried", max_tokens=200, **asked)
    frames = wire.until("token", 2)
    assert pool.gateway.http.post("/v1/generations/hurried/end_thinking").is_success
    while not text_of(frames):
        frames += wire.until("token")
    wire.send("stop", id="hurried")
    assert wire.until("done")[-1]["finish_reason"] == "user_stopped"


def test_a_reply_is_continued_where_that_is_exact(pool, wire):
    asked = {"prompt": "Once upon a time", "temperature": 0}
    whole = wire.generate(**asked, max_tokens=8, seed=7)
    place = {"id": whole[0]["id"], "after": 4}
    assert ids_of(wire.generate(**asked, max_tokens=5, continue_from=place)) == ids_of(whole)
    sampled = asked | {"temperature": 1, "max_tokens": 2, "continue_from": place}
    fork = wire.generate(**sampled, seed=1)
    assert ids_of(fork)[:3] == ids_of(whole)[:3]
    inexact = wire.generate(**sampled, presence_penalty=1)
    assert inexact[-1]["error"]["param"] == "continue_from"
