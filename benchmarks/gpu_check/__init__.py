"""`make gpu-check`: proves the CUDA path on a GPU, and records its speed. See docs/gpu.md."""
