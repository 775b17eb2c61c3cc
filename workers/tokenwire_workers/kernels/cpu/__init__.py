"""Numba kernels whose results don't depend on the batch."""
