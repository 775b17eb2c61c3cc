"""Compiled code: Numba for the CPU, Triton for CUDA."""
