"""The step that takes the most memory, for a dry run before the KV cache has taken the rest."""

import math

import numpy as np
import torch

from tokenwire.request import Request
from tokenwire_workers.backends.interface import Backend
from tokenwire_workers.batch import PAGE, Chunk
from tokenwire_workers.causal.scheduler import IDLE_BUDGETS, MAX_SCORED
from tokenwire_workers.loading.metadata import ModelMetadata
from tokenwire_workers.sampling import Sampler, sample

# With even logits, this top-p needs every row sorted in full.
_COSTLIEST = Request(prompt=[0], temperature=1, top_k=0, top_p=0.99, top_logprobs=1)


def run_worst_step(metadata: ModelMetadata, slots: int, budget: int, backend: Backend) -> None:
    """Every slot and the most prompt tokens. All write to one page, so the logits mean nothing."""
    chunks, left = [], IDLE_BUDGETS * budget + slots - 1
    for key in range(slots):
        length = min(metadata.context, left - (slots - 1 - key))
        pages, scored = [0] * math.ceil(length / PAGE), 1 if key else min(length, MAX_SCORED)
        chunks.append(Chunk(key, [0] * length, 0, pages, scored))
        left -= length
    logits = backend.forward(chunks)
    banned = dict.fromkeys(range(slots), np.zeros(logits.shape[1], np.bool_))
    sampler = Sampler(_COSTLIEST, metadata.sampling_defaults, [])
    sample(torch.zeros_like(logits[:slots]), [sampler] * slots, banned)
