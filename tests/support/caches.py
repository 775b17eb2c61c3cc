"""Runs the batched back end on a CPU with the cache that an accelerator has."""

from functools import partial

from tokenwire_workers.backends.batched import Batched
from tokenwire_workers.backends.kv_cache import TensorCache


def use_tensor_cache(monkeypatch):
    def choose(self, hardware):
        return self._try_cache(partial(TensorCache, device="cpu", dtype=self.dtype))

    monkeypatch.setattr(Batched, "_choose_cache", choose)
