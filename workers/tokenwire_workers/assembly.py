"""From settings to a served model. The only place that names the decoders.

Each decoder is imported when it is built, so that a worker loads only the libraries that it uses.
"""

import ctypes
import gc
import hashlib
import json
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass

from tokenwire.bus import keys
from tokenwire.bus.messages import Claim
from tokenwire.errors import SetupError
from tokenwire.request import Request
from tokenwire.settings import WorkerSettings
from tokenwire_workers.batch import PAGE
from tokenwire_workers.engine.decoder import Decoder
from tokenwire_workers.engine.generation import Generation
from tokenwire_workers.engine.offline import offline_engine
from tokenwire_workers.loading.metadata import ModelMetadata
from tokenwire_workers.text.pipeline import TextPipeline
from tokenwire_workers.text.vocabulary import Vocabulary

_CPU_PREFILL_TOKENS = 96
_GPU_PREFILL_TOKENS = 1024
_COMPILES_PER_KEY = max(
    2, (os.cpu_count() or 1) // 2
)  # at once, since each may take a core for long


@dataclass(frozen=True, kw_only=True)
class _Loaded:
    """A decoder, and what the rest of the worker must know about it."""

    decoder: Decoder
    metadata: ModelMetadata
    fingerprint: str
    context: int  # the longest sequence that both the model and its cache can hold
    slots: int
    device: str
    is_sound: Callable[[], bool] = lambda: True
    is_diffusion: bool = False
    vocabulary: Vocabulary | None = None  # if the decoder needed one


class ServedModel:
    """Turns claims into generations, and has the decoder that continues them."""

    def __init__(self, settings: WorkerSettings) -> None:
        loaded = _connect_upstream(settings) if settings.upstream else _load_weights(settings)
        self.name = settings.served_name or settings.model[0]
        self.decoder = loaded.decoder
        self.metadata = metadata = loaded.metadata
        self.fingerprint = loaded.fingerprint
        self.context = loaded.context
        self.slots = loaded.slots
        self.device = loaded.device
        self.is_sound = loaded.is_sound
        self.is_diffusion = loaded.is_diffusion
        self.config_digest = metadata.config_digest
        self.sampling_defaults = metadata.sampling_defaults
        self.text = TextPipeline(
            metadata, self.context, settings.chat_template, settings.reply_format, loaded.vocabulary
        )
        self.has_chat_template = self.text.has_chat_template
        self._compiling: dict[str, threading.Semaphore] = {}
        if not settings.upstream:
            self._warm_up()
        _return_memory()

    def prepare(self, claim: Claim) -> Generation:
        """The slow part of admitting a request. It runs on the task's thread, not the engine's."""
        self.decoder.check(claim.request)
        with self._turn_to_compile(claim):
            prompt_ids, text, constraint = self.text.prepare(claim)
        eos_ids = self.metadata.eos_ids
        generation = Generation(claim, prompt_ids, text, eos_ids, self.context, constraint)
        self.decoder.restore_counters(generation)
        generation.start(self.fingerprint)
        return generation

    def _turn_to_compile(self, claim: Claim) -> AbstractContextManager[object]:
        request, key = claim.request, keys.tenant_of(claim.address)
        has_grammar = request.json_schema or request.regex or request.grammar or request.must_call
        if has_grammar or any(tool.strict for tool in request.callable_tools):
            return self._compiling.setdefault(key, threading.Semaphore(_COMPILES_PER_KEY))
        return nullcontext()

    def _warm_up(self) -> None:
        """Compile now what the first request would otherwise wait for."""
        prompt = [self.text.vocabulary.neutral_id]
        request = Request(prompt=prompt, max_tokens=1, temperature=1, top_p=0.9)
        engine = offline_engine(self.decoder, receive=lambda update: None)
        outcome = engine.submit(self.prepare(Claim("warm.up", "", 0, request, None, [], 0)))
        engine.run_until_idle()
        if outcome.result() == "error":  # it would fail every request at once, and so look idle
            raise SetupError(
                f"can't serve model {self.metadata.name}: its logits are not finite; its weights "
                "are damaged, or overflow in this number type"
            )
        self.decoder.tokens_computed = 0


def _connect_upstream(settings: WorkerSettings) -> _Loaded:
    """A model that another server computes. Of the checkpoint, only the metadata is read."""
    from tokenwire_workers.upstream.decoder import UpstreamDecoder
    from tokenwire_workers.upstream.link import Link

    metadata = ModelMetadata(settings.model[0])
    link = Link(settings, metadata)
    served = link.description
    # Never the URL: replicas of one model must be able to continue each other's replies.
    identity = [metadata.tokenizer.get_vocab(), settings.upstream_fingerprint or served.model]
    return _Loaded(
        decoder=UpstreamDecoder(link, metadata.sampling_defaults),
        metadata=metadata,
        fingerprint=hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:32],
        context=min(served.context, settings.max_context or served.context),
        slots=settings.max_batch or served.slots,
        device="upstream",
        vocabulary=link.vocabulary,
    )


def _load_weights(settings: WorkerSettings) -> _Loaded:
    """A model that this process computes, with torch."""
    from tokenwire_workers.diffusion.families import recognise
    from tokenwire_workers.loading.checkpoint import Checkpoint
    from tokenwire_workers.loading.hardware import Hardware

    hardware = Hardware(settings)
    checkpoint: Checkpoint
    decoder: Decoder
    if family := recognise(settings):
        from tokenwire_workers.diffusion.checkpoint import DiffusionCheckpoint
        from tokenwire_workers.diffusion.decoder import DiffusionDecoder

        if hardware.int8 or hardware.split_context:
            name = "--quantize" if hardware.int8 else "TOKENWIRE_SPLIT_CONTEXT"
            raise SetupError(f"{name} is not for diffusion models")
        checkpoint = DiffusionCheckpoint(settings.model[0], family, settings.max_context)
        decoder = DiffusionDecoder(checkpoint, hardware, settings)
        context = checkpoint.metadata.context
    else:
        from tokenwire_workers.backends.choice import choose_backend
        from tokenwire_workers.causal.decoder import CausalDecoder

        metadata = ModelMetadata(settings.model[0], settings.max_context)
        checkpoint = Checkpoint(metadata, hardware)
        backend = choose_backend(checkpoint, hardware, settings)
        default_budget = _CPU_PREFILL_TOKENS if hardware.is_cpu else _GPU_PREFILL_TOKENS
        budget = settings.prefill_tokens or default_budget
        speculate = settings.speculation == "auto"
        decoder = CausalDecoder(backend, metadata.sampling_defaults, budget, speculate)
        context = min(metadata.context, backend.pages * PAGE)
    return _Loaded(
        decoder=decoder,
        metadata=checkpoint.metadata,
        fingerprint=checkpoint.fingerprint + ("-int8" if hardware.int8 else ""),
        context=context,
        slots=hardware.max_batch,
        device=str(hardware.device),
        is_sound=hardware.is_sound,
        is_diffusion=family is not None,
    )


def _return_memory() -> None:
    gc.collect()
    if sys.platform == "linux":
        with suppress(AttributeError):  # glibc keeps what loading has freed, unless asked
            ctypes.CDLL(None).malloc_trim(0)
