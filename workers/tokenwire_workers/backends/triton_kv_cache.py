"""The paged cache on CUDA. Importing it needs Triton, which comes with torch's CUDA builds."""

import torch

from tokenwire_workers.backends.kv_cache import Batch, Shape, States, Tensor, TensorCache
from tokenwire_workers.batch import Layout
from tokenwire_workers.kernels.cpu.attention import AttentionParams
from tokenwire_workers.kernels.cuda import attention as cuda_attention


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
        self, states: States, keys: Tensor, values: Tensor, params: AttentionParams, batch: Batch
    ) -> Tensor:
        return cuda_attention.attend(
            *(states.q, keys, values, batch.blocks, batch.positions, batch.pages),
            *(params, states.sinks, self._multiprocessors),
        )
