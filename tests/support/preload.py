"""What the fork server imports, so that no worker or gateway has to after its fork."""

# ruff: noqa: F401
import gc

import numba
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import tests.support.cluster
import tests.support.worker
import tokenwire_gateway.server
import tokenwire_workers.backends.choice
import tokenwire_workers.causal.decoder
import tokenwire_workers.diffusion.decoder

numba.njit(lambda: 0)()  # Numba fills its tables on first use, which is most of a worker's start
gc.freeze()  # a fork's first full collection would copy every page that holds an object
