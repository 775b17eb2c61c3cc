"""Attention with long contexts split across multiprocessors, and its check at start-up."""

import sys
from contextlib import nullcontext

import pytest
import torch

from tests.support import local
from tests.support.models import random_model
from tests.support.pretended_gpu import pretended_gpu
from tests.support.triton import DEVICE, INTERPRETED, needs_triton
from tokenwire.errors import SetupError
from tokenwire.settings import HardwareSettings
from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.backends.graphs import Bucket
from tokenwire_workers.backends.kv_cache import Batch, Shape, States, TensorCache
from tokenwire_workers.batch import PAGE, Chunk, lay_out
from tokenwire_workers.kernels.cpu.attention import AttentionParams
from tokenwire_workers.loading.hardware import Hardware

pytestmark = needs_triton

H100, SMALL_GPU = 132, 4  # multiprocessors: the interpreter is quicker with few


@pytest.fixture
def attention():
    from tokenwire_workers.kernels.cuda import attention

    return attention


@pytest.fixture
def merges(attention, monkeypatch):
    """How many parts of each merge's scratch memory were written, and the rows left to merge."""
    seen, merge, new_empty = [], attention.merge, torch.Tensor.new_empty

    def watch(partials, out, *rest):
        parts = int(partials[:, 0, 0, -1].isfinite().sum())
        seen.append((parts, (out == 0).flatten(1).all(1).nonzero().flatten().tolist()))
        merge(partials, out, *rest)

    def stale(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(attention, "merge", watch)
    monkeypatch.setattr(torch.Tensor, "new_empty", stale)
    return seen


def check(
    attention, shape, spans, window=0, softcap=0.0, sunk=False, padding=0, multiprocessors=SMALL_GPU
):
    """One step against plain torch. `spans` has each sequence's earlier and new tokens."""
    torch.manual_seed(0)
    counts = [(start + new) // PAGE + 1 for start, new in spans]
    tables = (torch.randperm(sum(counts)) + 1).split(counts)
    chunks = [
        Chunk(i, [0] * new, start, tables[i].tolist(), 0) for i, (start, new) in enumerate(spans)
    ]
    # What an earlier request left in the pages must never be read.
    keys, values = stored = torch.full(
        (2, (sum(counts) + 1) * PAGE, *shape[1:3]), torch.nan, device=DEVICE
    )
    for chunk in chunks:
        slots = lay_out([Chunk(0, [0] * chunk.end, 0, chunk.pages, 0)], 1).slots
        stored[:, slots] = torch.randn(2, chunk.end, *shape[1:3], device=DEVICE)
    layout = lay_out(chunks, attention.block_tokens(shape.heads // shape.kv_heads))
    rows = len(layout.tokens)
    q = 2 * torch.randn(rows + padding, shape.heads, shape.head_dim, device=DEVICE)
    sinks = 7 + torch.randn(shape.heads, device=DEVICE) if sunk else None
    params = AttentionParams(shape.heads, shape.head_dim**-0.5, window, softcap)

    plain = TensorCache([shape], 0, DEVICE, torch.float32)
    plain.begin(chunks)
    expected = plain._read(States(q[:rows], keys, values, sinks), keys, values, params, plain.batch)
    bucket = Bucket(rows + padding, 0, len(layout.blocks) + padding)
    flat = torch.from_numpy(bucket.pad(layout, 0)).to(DEVICE)
    batch = Batch.over(flat, [*bucket.sizes, len(layout.pages)])
    found = attention.attend(
        q, keys, values, batch.blocks, batch.positions, batch.pages, params, sinks, multiprocessors
    )
    torch.testing.assert_close(found[:rows], expected, atol=2e-5, rtol=1e-4)
    assert not found[rows:].any()


@pytest.mark.parametrize(
    ("shape", "spans", "options", "parts", "merged_rows"),
    [
        # A short stream between long ones, in a graph's padded shape. The last one's fourth part has no keys.
        (Shape(2, 2, 10), [(600, 1), (40, 1), (1050, 1)], {"sunk": True, "padding": 2}, 6, [0, 2, 3, 4]),
        # The third part begins within the block, so its first tokens see none of that part.
        (Shape(2, 1, 16), [(760, 16)], {"softcap": 1.5, "multiprocessors": H100}, 3, list(range(16))),
        (Shape(3, 1, 40), [(2000, 3), (20, 1)], {"window": 530, "sunk": True}, 2, [0, 1, 2]),
        # Heads this wide take several programs, in the merge too.
        (Shape(11, 1, 260), [(510, 3)], {}, 2, [0, 1, 2]),
        # Few multiprocessors limit the parts, and so the scratch memory.
        (Shape(1, 1, 16), [(3000, 1), (1000, 1)], {}, 7, [0, 1]),
        (Shape(2, 1, 16), [(510, 1), (0, 2)], {}, 0, []),
    ],
)  # fmt: skip
def test_split_attention_equals_plain_torch(
    attention, merges, shape, spans, options, parts, merged_rows
):
    check(attention, shape, spans, **options)
    assert merges == [(parts, merged_rows)]


@pytest.mark.parametrize("options", [{"padding": 32}, {"window": 128}, {"multiprocessors": 0}])
def test_no_merge_for_a_large_batch_or_a_small_window_or_with_the_setting_off(
    attention, merges, options
):
    check(attention, Shape(2, 1, 16), [(600, 1)], **options)
    assert merges == []


@pytest.fixture
def start(monkeypatch):
    """Starts a back end whose attention must be split."""

    def start(architecture="llama", **options):
        def tune(batched):
            from tokenwire_workers.backends import cuda_tuning

            monkeypatch.setattr(cuda_tuning, "_time", lambda launch: 0)
            cuda_tuning.tune(batched, hardware, 64, worst_step=lambda backend: None)

        settings = {"device": "pretended" if INTERPRETED else "cuda", "dtype": "float32"}
        hardware = Hardware(
            HardwareSettings(_env_file=None, cache_mb=1, split_context=True, **settings)
        )
        sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
        return Batched(random_model(architecture, 300, **sizes | options), hardware, 64, tune)

    with pretended_gpu(stand_ins={}) if INTERPRETED else nullcontext():
        yield start


def test_each_kind_of_layer_is_really_split_once_at_start_up(merges, start):
    kinds = ["sliding_attention", "full_attention"]
    backend = start("gemma2", num_hidden_layers=2, layer_types=kinds, sliding_window=512)
    assert backend.can_be_captured
    assert [rows for parts, rows in merges if parts] == [[0, 1, 2, 3, 4, 5]] * 2
    backend.forward([Chunk(0, [0], 0, [0], 1)])
    assert merges[-1] == (0, [])  # the cache that stays would split too


@pytest.mark.parametrize(
    "spoil",
    [lambda partials: partials[1].zero_(), lambda partials: partials[0].fill_(torch.nan)],
    ids=["a part is lost", "stale memory"],
)
def test_a_broken_kernel_is_refused_at_start_up(attention, start, monkeypatch, spoil):
    def broken(partials, *rest, merge=attention.merge):
        spoil(partials)
        merge(partials, *rest)

    monkeypatch.setattr(attention, "merge", broken)
    with pytest.raises(SetupError, match=r"TOKENWIRE_SPLIT_CONTEXT .* differs from unsplit by"):
        start("gemma2", layer_types=["full_attention"])


def test_the_setting_is_refused_without_triton(start, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenwire_workers.backends.triton_kv_cache", None)
    with pytest.raises(SetupError, match=r"TOKENWIRE_SPLIT_CONTEXT .* ModuleNotFoundError"):
        start()


@pytest.mark.gpu
@pytest.mark.parametrize("spans", [[(8000, 1)], [(32000, 16)], [(32000, 1), (8000, 4), (50, 1)]])
def test_long_contexts_in_llama_8b_s_shape(attention, merges, spans):
    check(attention, Shape(32, 8, 128), spans, padding=3, multiprocessors=H100)
    assert merges[0][0] > 16


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
def test_replies_to_long_prompts_are_the_same_split_and_unsplit(model_folder, graphs):
    folder = model_folder("llama", max_position_embeddings=4096)
    torch.manual_seed(0)
    greedy = {"temperature": 0, "logprobs": True, "max_tokens": 40, "ignore_eos": True}
    requests = [greedy | {"prompt": torch.randint(3, 256, [n]).tolist()} for n in (3000, 500, 9)]

    def logprobs(**settings):
        model = local.load(folder, device="cuda", dtype="float32", cuda_graphs=graphs, **settings)
        assert model.decoder.name == ("batched+graphs" if graphs else "batched")
        return torch.tensor([result.logprobs for result in local.run(model, *requests)])

    torch.testing.assert_close(
        logprobs(split_context=True), logprobs(split_context=False), atol=1e-3, rtol=0
    )
