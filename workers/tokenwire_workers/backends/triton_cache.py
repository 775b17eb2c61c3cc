"""The paged cache on CUDA. Importing it needs Triton, which comes with torch's CUDA builds."""

import torch

from tokenwire_workers.backends.caches import Shape, Tensor, TensorCache
from tokenwire_workers.backends.layout import Layout
from tokenwire_workers.kernels import cuda_attention
from tokenwire_workers.kernels.attention import Rule


class TritonCache(TensorCache):
    def __init__(self, shape: Shape, pages: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(shape, pages, device, dtype)
        self.block_tokens = cuda_attention.block_tokens(shape.heads // shape.kv_heads)

    def _plan(self, layout: Layout) -> None:
        """The kernel reads the layout itself, which is what lets a CUDA graph replay it."""

    def _read(self, q: Tensor, keys: Tensor, values: Tensor, rule: Rule) -> Tensor:
        batch = self.batch
        return cuda_attention.attend(
            q, keys, values, batch.blocks, batch.positions, batch.pages, rule
        )
