"""Compiles the CUDA kernels with no GPU, as a worker would launch them.

python -m tests.support.compile_kernels CAPABILITY SHAPE...
For each variant it prints the kernel, its shared memory, and whether it uses tensor cores.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from tokenwire_workers.kernels.cpu.attention import AttentionParams
from tokenwire_workers.kernels.cuda import attention, rotary, scan, split

# Heads, key heads, their width, the window, whether it has sinks and a soft cap, and the type.
SHAPES = {
    "llama": (32, 8, 128, 0, False, torch.bfloat16),
    "llama-float16": (32, 8, 128, 0, False, torch.float16),
    "llama-float32": (32, 8, 128, 0, False, torch.float32),
    "sinks": (64, 8, 64, 4096, True, torch.bfloat16),
    "gemma4": (8, 4, 256, 1024, False, torch.bfloat16),
    "gemma4-global": (16, 2, 512, 0, False, torch.bfloat16),
}


class Driver:
    """As much of a GPU's driver as compiling asks for."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class CompileOnly:
    """Stands in for a kernel, and keeps the variants that its launches would need."""

    def __init__(self, kernel):
        self.kernel, self.variants = kernel, {}

    def __getitem__(self, grid):
        def launch(*arguments, **options):
            compiled = self.kernel.warmup(*arguments, grid=grid, **options)
            self.variants[compiled.hash] = compiled

        return launch


def launch_all(heads, kv_heads, head_dim, window, sunk, dtype):
    params = AttentionParams(heads, 0.1, window, 30.0 if sunk else 0.0)
    keys = torch.zeros(1, kv_heads, head_dim, dtype=dtype)
    sinks = keys.new_zeros(heads) if sunk else None
    for rows in (1, 3, 16, 32, 33):  # the last has too many blocks to be split
        columns = torch.zeros(5 * rows, dtype=torch.int64).split([3 * rows, rows, rows])
        qkv = keys.new_zeros(rows, heads + 2 * kv_heads, head_dim)
        step = (qkv[:, :heads], keys, keys, columns[0].view(-1, 3), *columns[1:])
        attention.attend(*step, params, sinks, 132)
        cos = keys.new_zeros(rows, head_dim)
        for norms in (None, keys.new_zeros(heads + kv_heads, head_dim)):
            rotary.rotate(qkv[:, : heads + kv_heads], cos, cos, norms, 1e-6)


def launch_scans():
    """In the shapes of Qwen3.5's gated delta nets and of Nemotron 3's Mamba 2."""
    for heads, key_heads, width, corrects in [(32, 16, 128, True), (64, 8, 64, False)]:
        for rows in (1, 3, 16):
            spans = torch.zeros(5 * rows, dtype=torch.int64)[rows:].view(-1, 4)
            q, v = torch.zeros(rows, key_heads, 128), torch.zeros(rows, heads, width)
            rates = torch.zeros(rows, heads)
            scan.scan(spans, [q, q, v, rates, rates], corrects, torch.zeros(1), v)


def main(capability, *shapes):
    triton.runtime.driver.set_active(Driver(int(capability)))
    kernels = list(map(CompileOnly, (attention._attend, split._merge, rotary._rotate, scan._scan)))
    attention._attend, split._merge, rotary._rotate, scan._scan = kernels
    for shape in shapes:
        launch_all(*SHAPES[shape])
    launch_scans()
    for kernel in kernels:
        for compiled in kernel.variants.values():
            has_mma = "mma.sync" in compiled.asm["ptx"] or "wgmma." in compiled.asm["ptx"]
            print(compiled.name, compiled.metadata.shared, has_mma)


if __name__ == "__main__":
    main(*sys.argv[1:])
