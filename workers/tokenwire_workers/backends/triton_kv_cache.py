"""The paged cache on CUDA. Importing it needs Triton, which comes with torch's CUDA builds."""

import torch

from tokenwire_workers.backends.interface import Unsupported
from tokenwire_workers.backends.kv_cache import Shape, States, Tensor, TensorCache
from tokenwire_workers.batch import PAGE, Chunk, Layout
from tokenwire_workers.kernels.cpu.attention import AttentionParams
from tokenwire_workers.kernels.cuda import attention as cuda_attention

# The comparison's step, as each sequence's earlier and new tokens: two long ones and a short one.
_COMPARED = ((1100, 1), (1150, 5), (3, 1))
_COMPARED_PAGES = 37
_COMPARED_SINK = 8.0  # it weighs about as much as a long context's keys together


class TritonCache(TensorCache):
    """A `TensorCache` whose attention is one Triton kernel that reads the pages in place."""

    def __init__(
        self,
        shapes: list[Shape],
        pages: int,
        device: torch.device,
        dtype: torch.dtype,
        split_context: bool = False,
    ) -> None:
        super().__init__(shapes, pages, device, dtype)
        self.block_tokens = cuda_attention.block_tokens(max(s.heads // s.kv_heads for s in shapes))
        self._multiprocessors = (
            torch.cuda.get_device_properties(device).multi_processor_count if split_context else 0
        )

    def _plan(self, layout: Layout) -> None:
        """The kernel reads the layout itself, which is what lets a CUDA graph replay it."""

    def _read(
        self, states: States, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        batch = self.batch
        return cuda_attention.attend(
            *(states.q, keys, values, batch.blocks, batch.positions, batch.pages),
            *(params, states.sinks, self._multiprocessors),
        )


class SplitProbe(TritonCache):
    """Compares split attention with unsplit, once for each kind of layer that calls on it."""

    def __init__(
        self, shapes: list[Shape], pages: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(shapes, pages, device, dtype)
        self._compared: set[tuple[Shape, AttentionParams, bool]] = set()

    def attend(self, layer: int, states: States, params: AttentionParams) -> Tensor:
        shape = Shape(params.heads, *states.k.shape[1:])
        kind = (shape, params, states.sinks is None)
        if kind not in self._compared:
            self._compared.add(kind)
            _compare(shape, params, states)
        return super().attend(layer, states, params)


def _compare(shape: Shape, params: AttentionParams, like: States) -> None:
    """On random keys, since computing a long context with the model would be slow."""
    device, dtype = like.q.device, like.q.dtype
    generator = torch.Generator().manual_seed(0)

    def draw(rows: int, heads: int) -> Tensor:
        return torch.randn(rows, heads, shape.head_dim, generator=generator).to(device, dtype)

    keys, values = (draw(_COMPARED_PAGES * PAGE, shape.kv_heads) for _ in range(2))
    pages = torch.randperm(_COMPARED_PAGES, generator=generator).tolist()
    chunks = [Chunk(start, [0] * count, start, pages, 0) for start, count in _COMPARED]
    rows = sum(count for _, count in _COMPARED)
    q = draw(rows, shape.heads) * (1.5 / params.scale / shape.head_dim**0.5)
    sinks = None if like.sinks is None else torch.full_like(like.sinks, _COMPARED_SINK)

    def read(split_context: bool) -> Tensor:
        cache = TritonCache([shape], 0, device, dtype, split_context)
        cache.begin(chunks)
        return cache._read(like._replace(q=q, sinks=sinks), keys, values, params).float()

    found, expected = read(split_context=True), read(split_context=False)
    error = ((found - expected).norm(dim=2) / expected.norm(dim=2)).max()
    if not error < (1e-4 if dtype == torch.float32 else 0.03):
        raise Unsupported(f"split attention differs from unsplit by {error:.2%} for {shape}")
