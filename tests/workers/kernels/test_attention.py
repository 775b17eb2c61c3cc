"""Each attention kernel against the plain torch version."""

import pytest
import torch

from tests.support.triton import DEVICE, needs_triton
from tokenwire_workers.backends.kv_cache import CpuCache, Shape, States, TensorCache
from tokenwire_workers.batch import PAGE, Chunk
from tokenwire_workers.kernels.cpu.attention import AttentionParams
from tokenwire_workers.kernels.cpu.thread_pool import ThreadPool

THREAD_POOL = ThreadPool(3)
TRITON = pytest.param("triton", marks=needs_triton)


def plain_attention(q, k, v, params, sinks):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * params.scale
    if params.softcap:
        scores = torch.tanh(scores / params.softcap) * params.softcap
    age = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores[:, (age < 0) | (age >= (params.window or len(q)))] = -torch.inf
    mass = scores.exp().sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", scores.exp() / mass, v)


def triton_cache(shape, pages):
    from tokenwire_workers.backends.triton_kv_cache import TritonCache

    return TritonCache(shape, pages, DEVICE, torch.float32)


CACHES = {
    "triton": triton_cache,
    "numba": lambda shape, pages: CpuCache(shape, pages, THREAD_POOL),
    "torch": lambda shape, pages: TensorCache(shape, pages, torch.device("cpu"), torch.float32),
}


@pytest.mark.parametrize("kind", ["numba", "torch", TRITON])
@pytest.mark.parametrize(
    ("window", "softcap", "sunk"),
    [(0, 0.0, False), (40, 0.0, False), (1, 0.0, False), (0, 1.5, False), (40, 0.0, True)],
)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(9, 3, 64), (2, 2, 10), (7, 1, 40), (4, 1, 512)]
)
def test_attention_over_scattered_pages(kind, window, softcap, sunk, heads, kv_heads, head_dim):
    torch.manual_seed(0)
    cache = CACHES[kind]([Shape(heads, kv_heads, head_dim)], 9)
    sinks = 3 * torch.randn(heads) if sunk else None
    params = AttentionParams(heads, head_dim**-0.5, window, softcap)

    def attend(chunks, states):
        device = cache.begin(chunks).tokens.device
        return cache.attend(
            0, States(*(each.to(device) for each in (*states, sinks) if each is not None)), params
        ).cpu()

    # What an earlier request left in the pages must never be read.
    stale = [
        torch.full((9 * PAGE, count, head_dim), torch.nan) for count in (heads, kv_heads, kv_heads)
    ]
    attend([Chunk(0, [0] * 9 * PAGE, 0, list(range(9)), 0)], stale)

    tables, cuts = [[8, 1, 5, 3, 7], [2, 6, 0]], [[0, 1, 33, 149, 150], [0, 64, 65, 66, 70]]
    sequences = [
        [torch.randn(cut[-1], count, head_dim) for count in (heads, kv_heads, kv_heads)]
        for cut in cuts
    ]
    expected = [plain_attention(*states, params, sinks) for states in sequences]
    for step in range(4):
        spans = [slice(cut[step], cut[step + 1]) for cut in cuts]
        chunks = [
            Chunk(i, [0] * (s.stop - s.start), s.start, tables[i], 0) for i, s in enumerate(spans)
        ]
        states = [torch.cat([sequences[i][part][spans[i]] for i in (0, 1)]) for part in range(3)]
        plain = torch.cat([expected[i][spans[i]] for i in (0, 1)])
        torch.testing.assert_close(attend(chunks, states), plain, atol=2e-5, rtol=1e-4)
