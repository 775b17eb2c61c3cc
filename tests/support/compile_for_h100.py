"""Compiles the CUDA attention kernels with no GPU, and prints each one's shared memory.

python -m tests.support.compile_for_h100 HEADS KEY_HEADS HEAD_DIM WINDOW MULTIPROCESSORS
A window brings a soft cap and sinks with it.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokenwire_workers.kernels.cpu.attention import AttentionParams
from tokenwire_workers.kernels.cuda import attention, split


class Driver:
    """As much of a GPU's driver as compiling asks for."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


class CompileOnly:
    """Stands in for a kernel, and keeps the variants that its launches would need."""

    def __init__(self, kernel):
        self.kernel, self.variants = kernel, {}

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            compiled = self.kernel.warmup(*arguments, grid=grid, **options)
            self.variants[compiled.hash] = compiled

        return launch


def main(heads, kv_heads, head_dim, window, multiprocessors):
    triton.runtime.driver.set_active(Driver())
    kernels = attention._attend, split._merge = (
        CompileOnly(attention._attend),
        CompileOnly(split._merge),
    )
    params = AttentionParams(heads, 0.1, window, 30.0 if window else 0.0)
    keys = torch.zeros(1, kv_heads, head_dim, dtype=torch.bfloat16)
    sinks = keys.new_zeros(heads) if window else None
    for rows in (1, 3, 16, 32):
        blocks, positions, pages = torch.zeros(5 * rows, dtype=torch.int64).split(
            [3 * rows, rows, rows]
        )
        q = keys.new_zeros(rows, heads, head_dim)
        attention.attend(
            q, keys, keys, blocks.view(-1, 3), positions, pages, params, sinks, multiprocessors
        )
    for kernel in kernels:
        for compiled in kernel.variants.values():
            print(compiled.name, compiled.metadata.shared)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
