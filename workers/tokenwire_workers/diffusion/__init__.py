"""Masked-diffusion models, which fill a block of masks over several passes."""
