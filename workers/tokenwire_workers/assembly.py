"""A loaded model: turns claims into replies, and has the decoder that continues them."""

import ctypes
import gc
import sys
from contextlib import suppress

from tokenwire.bus.messages import Claim
from tokenwire.request import Request
from tokenwire.settings import WorkerSettings
from tokenwire_workers.backends.choice import choose_backend
from tokenwire_workers.backends.interface import PAGE
from tokenwire_workers.causal.decoder import CausalDecoder
from tokenwire_workers.diffusion.checkpoint import DiffusionCheckpoint
from tokenwire_workers.diffusion.decoder import DiffusionDecoder
from tokenwire_workers.diffusion.families import recognise
from tokenwire_workers.engine.generation import Reply
from tokenwire_workers.engine.loop import Decoder
from tokenwire_workers.loading.checkpoint import Checkpoint
from tokenwire_workers.loading.hardware import Hardware
from tokenwire_workers.text.detokenizer import Vocabulary
from tokenwire_workers.text.grammar import Grammars
from tokenwire_workers.text.parser_choice import Parsers
from tokenwire_workers.text.prompts import Prompts

_CPU_PREFILL_TOKENS = 96
_GPU_PREFILL_TOKENS = 1024


class Model:
    def __init__(self, settings: WorkerSettings) -> None:
        self.name = settings.served_name or settings.model[0]
        self.hardware = Hardware(settings)
        checkpoint, self.decoder, self.context = _load(settings, self.hardware)
        self._checkpoint = checkpoint
        self.fingerprint = checkpoint.fingerprint
        self._vocabulary = Vocabulary(checkpoint.tokenizer, checkpoint.eos_ids)
        self._prompts = Prompts(
            checkpoint.tokenizer,
            checkpoint.vocab_size,
            self.context,
            settings.chat_template,
            checkpoint.closing_id,
        )
        self._grammars = Grammars(checkpoint.tokenizer, checkpoint.vocab_size, checkpoint.eos_ids)
        self._parsers = Parsers(checkpoint.tokenizer, self._vocabulary, checkpoint.eos_ids)
        self.has_chat_template = self._prompts.has_template
        self.is_diffusion = isinstance(self.decoder, DiffusionDecoder)
        self._warm_up()
        _return_memory()

    def prepare(self, claim: Claim) -> Reply:
        """The slow part of admitting a request. It runs on the task's thread, not the engine's."""
        request = claim.request
        if isinstance(self.decoder, DiffusionDecoder):
            self.decoder.check(request)
        prompt_ids = claim.prompt_ids or self._prompts.encode(request)
        constraint = self._grammars.compile(request)
        reply = Reply(
            claim,
            prompt_ids,
            self._vocabulary,
            self._prompts.stops(request),
            self._checkpoint.eos_ids,
            self.context,
            self._parsers.choose(claim, prompt_ids, constrained=constraint is not None),
            constraint,
        )
        reply.start(self.fingerprint)
        return reply

    def _warm_up(self) -> None:
        """Compile now what the first request would otherwise wait for."""
        request = Request(prompt=[self._vocabulary.neutral], max_tokens=1, temperature=1, top_p=0.9)
        reply = self.prepare(Claim("warm.up", "", 0, request, None, [], 0))
        self.decoder.step([reply])
        self.decoder.forget(reply)
        self.decoder.tokens_computed = 0


def _load(settings: WorkerSettings, hardware: Hardware) -> tuple[Checkpoint, Decoder, int]:
    """The checkpoint, its decoder, and the longest sequence that they can hold."""
    if family := recognise(settings):
        masked = DiffusionCheckpoint(settings.model[0], family, settings.max_context)
        return masked, DiffusionDecoder(masked, hardware, settings), masked.context
    checkpoint = Checkpoint(settings.model[0], settings.max_context)
    backend = choose_backend(checkpoint, hardware, settings)
    context = min(checkpoint.context, backend.pages * PAGE or checkpoint.context)
    budget = _CPU_PREFILL_TOKENS if hardware.is_cpu else _GPU_PREFILL_TOKENS
    defaults = checkpoint.sampling_defaults
    return checkpoint, CausalDecoder(backend, defaults, settings.prefill_tokens or budget), context


def _return_memory() -> None:
    gc.collect()
    if sys.platform == "linux":
        with suppress(AttributeError):  # glibc keeps what loading has freed, unless asked
            ctypes.CDLL(None).malloc_trim(0)
