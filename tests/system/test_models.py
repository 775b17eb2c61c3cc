"""Replies through the whole system equal transformers' own."""

import random

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.cluster import wait_for
from tests.support.models import load_stock, reference
from tests.support.tools import fetched
from tests.support.wire import ids_of, text_of
from tokenwire.settings import DEFAULT_MODEL

BATCH = 8
GREEDY = {"temperature": 0, "logprobs": True}


def check_alone_and_batched(cluster, stock, prompts, count, gate=None):
    """A `gate` holds the engine until the whole batch is in."""
    expected = [reference(stock, prompt, count) for prompt in prompts]
    gateway = cluster.add_gateway()
    with gateway.wire() as wire:
        alone = wire.generate(prompt=prompts[0], max_tokens=count, **GREEDY)
        if gate:
            held = {"prompt": gate.prompt, "max_tokens": 1, "background": True}
            gateway.http.post("/v1/generations", json=held).raise_for_status()
            wait_for(lambda: gate.entered)
        for index, prompt in enumerate(prompts):
            wire.send("generate", id=str(index), prompt=prompt, max_tokens=count, **GREEDY)
        frames = wire.until("started", len(prompts)) if gate else []
        cluster.open_gates()
        frames += wire.until("done", len(prompts))
    replies = [[frame for frame in frames if frame["id"] == str(i)] for i in range(len(prompts))]
    for reply, (ids, logprobs) in zip([alone, *replies], [expected[0], *expected], strict=True):
        assert ids_of(reply) == ids
        found = [frame["logprob"] for frame in reply if frame["type"] == "token"]
        assert found == pytest.approx(logprobs, abs=1e-3)
    return frames, replies


@pytest.mark.parametrize(
    ("architecture", "backend"),
    [
        ("llama", "fused"),
        ("qwen3", "fused"),
        ("llama", "batched"),
        ("gpt2", "batched"),
        ("qwen2", "batched"),
        ("mistral", "batched"),
        ("gemma2", "batched"),
        ("mamba", "plain"),
        ("lfm2", "batched"),
    ],
)
def test_greedy_ids_and_logprobs_equal_transformers(cluster, model_folder, architecture, backend):
    folder = model_folder(architecture)
    # Left to itself, a worker would run the Llama family on the fused back end.
    forced = {"backend": backend} if backend == "batched" else {}
    worker = cluster.add_worker(model=folder, prefill_tokens=24, max_batch=BATCH + 1, **forced)
    assert cluster.info(worker).backend == backend
    rng = random.Random(1)
    # The same last token, so replies differ only if the model heeds what came before.
    lengths = [130, 1, 5, 30, 31, 32, 63, 70]
    prompts = [[rng.randrange(3, 259) for _ in range(length)] + [50] for length in lengths]
    gate = cluster.script("a", gated=True)
    frames, replies = check_alone_and_batched(cluster, load_stock(folder), prompts, 40, gate)
    assert len({tuple(ids_of(reply)) for reply in replies}) >= BATCH - 1
    order = [frame["id"] for frame in frames if frame["type"] == "token"]
    assert max(len(set(order[i : i + BATCH])) for i in range(len(order))) >= BATCH - 2


@pytest.mark.parametrize("name", [DEFAULT_MODEL, "distilbert/distilgpt2"])
def test_real_models(cluster, name):
    tokenizer, stock = AutoTokenizer.from_pretrained(fetched(name)), load_stock(name)
    cluster.add_worker(model=name, threads=2)
    topics = ["Paris", "a cat", "the sea", "music", "Python", "rain", "bread", "日本"]
    prompts = [tokenizer.encode(f"Here is a story about {topic}. It") for topic in topics]
    _, replies = check_alone_and_batched(cluster, stock, prompts, 12)
    for reply in replies:
        assert text_of(reply) == tokenizer.decode(ids_of(reply), skip_special_tokens=True)


def test_chat_with_the_default_model(cluster):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = AutoTokenizer.from_pretrained(fetched(DEFAULT_MODEL))
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    cluster.add_worker(model=DEFAULT_MODEL, threads=2)
    with cluster.add_gateway().client() as client:
        stream = client.generate(messages=messages, temperature=0, max_tokens=20)
        assert "Paris" in "".join(token.text for token in stream)
    assert stream.token_ids == reference(DEFAULT_MODEL, prompt, 20)[0]
    assert stream.usage["prompt_tokens"] == len(prompt)


def test_a_hybrid_models_chat_is_cached_and_outlives_a_stop_and_a_worker(cluster, model_folder):
    folder = model_folder("qwen3_5")
    first = cluster.add_worker(model=folder, step_seconds=0.01)
    tokenizer, stock = AutoTokenizer.from_pretrained(folder), load_stock(folder)
    messages = [{"role": "user", "content": "Tell me of rivers. " * 20}]
    asked = {"messages": messages, "temperature": 0, "ignore_eos": True}
    with cluster.add_gateway().wire() as wire:
        wire.send("generate", id="stopped", max_tokens=500, **asked)
        wire.until("token", 3)
        wire.send("stop", id="stopped")
        assert wire.until("done")[-1]["finish_reason"] == "user_stopped"
        messages += [{"role": "assistant", "content": "Wet."}, {"role": "user", "content": "More"}]
        usage = wire.generate(max_tokens=1, **asked)[-1]["usage"]
        assert usage["cached_tokens"] >= 0.8 * usage["prompt_tokens"]

        wire.send("generate", max_tokens=100, **asked)
        frames = wire.until("token", 3)
        first.kill()
        second = cluster.add_worker(model=folder)
        frames += wire.until("done")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    logits = stock(torch.tensor([prompt + ids_of(frames)]), use_cache=False).logits[0]
    assert ids_of(frames) == logits[len(prompt) - 1 : -1].argmax(1).tolist()
    assert (len(ids_of(frames)), cluster.info(second).backend) == (100, "batched")


@pytest.mark.gpu
def test_on_cuda_through_the_whole_system(cluster):
    worker = cluster.add_worker(device="cuda", dtype="float32", cache_mb=64)
    assert (cluster.info(worker).device, cluster.info(worker).backend) == (
        "cuda:0",
        "batched+graphs",
    )
    prompts = [[token] * (9 * token) for token in range(3, 3 + BATCH)]
    check_alone_and_batched(cluster, load_stock(cluster.model), prompts, 40)
