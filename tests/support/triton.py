"""Where the Triton kernels' tests run: on a GPU, or on the CPU under Triton's interpreter."""

import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if INTERPRETED else "cuda")
needs_triton = [] if INTERPRETED else [pytest.mark.gpu]
