"""Replies about images, from tiny models of each family, on an engine in this process."""

import logging
import threading
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoModelForImageTextToText

from tests.support import local
from tests.support.caches import use_tensor_cache
from tests.support.models import CHAT_TEMPLATE, load_stock, save_vision_model
from tests.support.vision import (
    FAMILIES,
    claim_for,
    picture,
    save_seeing_model,
    saved,
    stock_processor,
    stock_reply,
)
from tokenwire import TokenwireError
from tokenwire_workers.backends.graphs import Bucket
from tokenwire_workers.backends.kv_cache import Batch
from tokenwire_workers.batch import PAGE, Chunk, ImageTokens, PlacedImage, lay_out

WORDS = "Some words that fill more than one page. "
CHAT = [
    ("user", WORDS, picture(0), "What is it?"),
    ("assistant", "Noise."),
    ("user", picture(1, 40, 72), picture(2, 24, 24), "And these?"),
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: save_seeing_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def model_of(folder_of):
    return cache(lambda name: local.load(folder_of(name), prefill_tokens=10, threads=1))


@pytest.fixture
def smol(model_of):
    return model_of("idefics3")


@pytest.fixture
def tiles(smol, monkeypatch):
    """Those that the tower has been given."""
    seen, encode = [], smol.images.tower.encode
    monkeypatch.setattr(smol.images.tower, "encode", lambda p: seen.append(p) or encode(p))
    return seen


def ask(model, turns, **options):
    generation = model.prepare(claim_for(turns, **options))
    return generation, local.finish(model, generation)[0]


def check_logits(model, folder, name, monkeypatch):
    stock = load_stock(folder, AutoModelForImageTextToText)
    stock.generation_config.eos_token_id = None
    prompt, ids, logits = stock_reply(stock, stock_processor(folder, name), CHAT, 6)
    texts = [{"prompt": WORDS * n, "temperature": 0, "max_tokens": 40, "ignore_eos": True} for n in (1, 3)]  # fmt: skip
    alone = [result.ids for result in local.run(model, *texts)]

    steps, found, forward = [], {}, model.decoder._backend.forward

    def spy(chunks):
        steps.append(chunks)
        rows = forward(chunks)
        for chunk, own in zip(chunks, rows.split([c.num_logits for c in chunks]), strict=True):
            if chunk.images:
                found.update(enumerate(own.clone(), chunk.end - chunk.num_logits))
        return rows

    monkeypatch.setattr(model.decoder._backend, "forward", spy)
    seeing = model.prepare(claim := claim_for(CHAT))
    for image in seeing.images:  # or the texts might end before the tower does
        model.images.encode(claim, image.digest).result()
    first, last = (local.prepare(model, **text) for text in texts)
    results = local.finish(model, first, seeing, last)

    assert seeing.prompt_ids == prompt
    assert [result.ids for result in results] == [alone[0], ids, alone[1]]
    ours = torch.stack([found[len(prompt) - 1 + step] for step in range(6)]).cpu()
    assert (ours - logits).abs().max() < 1e-3
    image = seeing.images[0]
    holding = [chunks for chunks in steps if any(image in chunk.shown for chunk in chunks)]
    assert image.start // PAGE < image.end // PAGE
    assert all(len(chunks) > 1 for chunks in holding)
    assert len(holding) == 1 if name == "gemma4_both_ways" else len(holding) > 1


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_in_a_batch_and_across_chunks_are_transformers(name, model_of, folder_of, monkeypatch):  # fmt: skip
    check_logits(model_of(name), folder_of(name), name, monkeypatch)


def test_the_accelerators_cache_attends_both_ways_too(folder_of, monkeypatch):
    use_tensor_cache(monkeypatch)
    folder = folder_of(name := "gemma4_both_ways")
    check_logits(local.load(folder, prefill_tokens=10), folder, name, monkeypatch)


def test_a_graphs_input_has_the_positions_that_an_image_shifts():
    grid = PlacedImage("", 1, ImageTokens([0] * 12, list(range(12)), columns=4))
    chunks = [Chunk(0, [7], 20, [3], 1, images=(grid,)), Chunk(1, [8], 5, [0], 1)]
    bucket, layout = Bucket(4, 2, 3), lay_out(chunks, 128)
    flat = torch.from_numpy(bucket.pad(layout, 999))
    batch = Batch.over(flat, [*bucket.sizes, len(layout.pages)])
    assert batch.rotary.tolist() == [20 - 12 + 4, 5, 0, 0]
    assert batch.positions.tolist() == [20, 5, 0, 0]
    assert batch.slots.tolist() == [3 * PAGE + 20, 5, 999, 999]
    assert (batch.logit_rows.tolist(), batch.pages.tolist()) == ([0, 1], [3, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_on_cuda_are_transformers(name, folder_of, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = local.load(folder_of(name), prefill_tokens=10, device="cuda", dtype="float32", cache_mb=64)  # fmt: skip
    check_logits(model, folder_of(name), name, monkeypatch)


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_both_ways"])
def test_a_prefix_that_ends_inside_an_image_is_reused(name, model_of):
    model, turns = model_of(name), [("user", "x", picture(3, 96, 48))]
    (generation, first), (_, again) = ask(model, turns), ask(model, turns)
    assert generation.images[0].start < again.record["cached_tokens"] < generation.images[0].end
    assert again.logprobs == pytest.approx(first.logprobs, abs=1e-4)


def test_two_pictures_of_one_size_share_no_page_from_the_picture_on(smol):
    (one, first), (other, second) = (ask(smol, [("user", WORDS * 2, picture(n), WORDS)]) for n in (4, 5))  # fmt: skip
    assert one.prompt_ids == other.prompt_ids
    assert second.record["cached_tokens"] == other.images[0].start // PAGE * PAGE > 0
    assert first.logprobs != pytest.approx(second.logprobs, abs=1e-3)


def test_the_tower_runs_once_for_a_key(smol, tiles):
    turns = [("user", picture(6), "?")]
    local.finish(smol, *(smol.prepare(claim_for(turns)) for _ in range(3)))
    assert len(tiles) == 5
    ask(smol, [*turns, ("assistant", "Noise."), ("user", "Sure?")])
    ask(smol, [("user", "Other words", picture(6))])
    assert len(tiles) == 5
    ask(smol, turns, tenant="another")
    assert len(tiles) == 10


def test_an_image_in_cached_pages_needs_no_features(smol, tiles, monkeypatch):
    turns = [("user", picture(7), WORDS)]
    ask(smol, turns)
    monkeypatch.setattr(smol.images._features, "find", lambda key: None)
    ask(smol, [*turns, ("assistant", "Noise."), ("user", "Sure?")])
    assert len(tiles) == 5


def test_others_go_on_while_a_tile_is_encoded_and_a_stop_spares_the_rest(smol, tiles, monkeypatch):
    entered, leave, encode = threading.Event(), threading.Event(), smol.images.tower.encode

    def slow(pixels):
        entered.set()
        assert leave.wait(30)
        return encode(pixels)

    monkeypatch.setattr(smol.images.tower, "encode", slow)
    seeing = smol.prepare(claim_for([("user", picture(8))]))
    text = local.prepare(smol, prompt="Hi", max_tokens=20, ignore_eos=True)
    smol.decoder.step([seeing])
    assert entered.wait(30)
    while not text.finished:
        smol.decoder.step([seeing, text])
    assert (len(text.token_ids), seeing.token_ids, tiles) == (20, [], [])
    for generation in (seeing, text):
        smol.decoder.forget(generation)
    leave.set()
    ask(smol, [("user", picture(9))])
    assert len(tiles) == 1 + 5


def test_a_tower_that_fails_ends_only_its_own_reply(smol, monkeypatch):
    monkeypatch.setattr(smol.images.tower, "encode", lambda pixels: 1 / 0)
    seeing = smol.prepare(claim_for([("user", picture(10))]))
    failed, text = local.finish(smol, seeing, local.prepare(smol, prompt="Hi", max_tokens=9, ignore_eos=True))  # fmt: skip
    assert "failed on an image with ZeroDivisionError" in failed.error
    assert len(text.ids) == 9


def test_a_typed_placeholder_is_text(smol):
    generation, result = ask(smol, [("user", "<image>", picture(0), "<ima", "ge>")])
    assert generation.prompt_ids.count(smol.images.token_id) == 5 * 16
    assert smol.metadata.tokenizer.decode(generation.prompt_ids, skip_special_tokens=True).count("<image>") == 2  # fmt: skip
    assert len(result.ids) == 6


def test_a_template_that_takes_only_text_gets_the_placeholder_written_in(folder_of, tmp_path):
    (file := tmp_path / "text.jinja").write_text(CHAT_TEMPLATE)
    model = local.load(folder_of("qwen3_vl"), chat_template=str(file))
    generation, _ = ask(model, [("user", "a"), ("tool", "b", picture(0, 16, 8), "c")])
    image = "<|vision_start|><|image_pad|><|image_pad|><|vision_end|>"
    assert f"<tool_response>\nb{image}c\n" in model.metadata.tokenizer.decode(generation.prompt_ids)


def test_images_count_and_are_truncated_and_another_worker_finds_those_kept(smol, folder_of):
    turn = [("user", picture(0), "?"), ("assistant", "Noise.")]
    turns = [*turn * 11, ("user", picture(11), "?"), turn[1], ("user", picture(12), "?")]
    with pytest.raises(TokenwireError, match="maximum context length is 2048"):
        smol.prepare(claim_for(turns))
    generation, first = ask(smol, turns, truncation="auto")
    assert 1 < len(generation.images) < 13
    assert smol.count(claim_for(turns)) > 2048
    assert smol.count(claim_for(turns, truncation="auto")) == len(generation.prompt_ids)

    other = local.load(folder_of("idefics3"), threads=1)
    moved, second = ask(other, turns, truncation="auto", prompt_ids=generation.prompt_ids)
    assert [i.digest for i in moved.images] == [i.digest for i in generation.images]
    assert second.logprobs == pytest.approx(first.logprobs, abs=1e-4)
    unlike = replace(claim_for([("user", picture(0, 64, 16))]), prompt_ids=generation.prompt_ids)
    with pytest.raises(TokenwireError, match="processes images unlike"):
        other.prepare(unlike)


@pytest.mark.parametrize("name", ["idefics3", "mistral3", "gemma4", "qwen3_vl"])
def test_a_picture_of_any_shape_is_read(name, model_of):
    shapes = [(1, 1), (3, 1), (1, 3), (3, 3), (5000, 3), (1, 900)]
    generation, result = ask(model_of(name), [("user", *(picture(0, *s) for s in shapes))])
    assert (len(generation.images), len(result.ids)) == (6, 6)


def test_a_damaged_picture_is_refused_in_the_newest_message_and_noted_before_it(smol):
    turns = [("user", "See", saved(picture(0))[:-900])]
    with pytest.raises(TokenwireError, match=r"messages\.0\.content\.1: the image is damaged"):
        ask(smol, turns)
    generation, result = ask(smol, [*turns, ("assistant", "No."), ("user", picture(0))])
    assert "See([An image was left out" in smol.metadata.tokenizer.decode(generation.prompt_ids)
    assert (len(generation.images), len(result.ids)) == (1, 6)


def test_a_model_that_is_text_only_says_why_and_drops_no_image_in_silence(folder_of, tmp_path, caplog):  # fmt: skip
    caplog.set_level(logging.WARNING)
    vision = FAMILIES["idefics3"]["vision"]
    for folder, settings, reason in [
        (folder_of("idefics3"), {"images": "off"}, ""),
        (folder_of("gemma4_both_ways"), {"backend": "plain"}, "text only, since the plain back end"),
        (save_vision_model(tmp_path / "a", "idefics3", "llama", vision), {}, "its processor or its tower"),
        (save_vision_model(tmp_path / "b", "gemma3", "gemma3_text", vision), {}, "for its family, gemma3"),
    ]:  # fmt: skip
        model = local.load(folder, **settings)
        assert not model.reads_images
        assert reason in caplog.text
        with pytest.raises(TokenwireError, match="does not support image input"):
            ask(model, CHAT)


def test_reading_images_leaves_the_fingerprint_as_it_was(model_of, folder_of):
    assert local.load(folder_of("qwen3_5"), images="off").fingerprint == model_of("qwen3_5").fingerprint  # fmt: skip
