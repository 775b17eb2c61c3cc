"""From settings to a served model. The only place that names the decoders.

Each decoder is imported when it is built, so that a worker loads only the libraries that it uses.
"""

import ctypes
import gc
import hashlib
import json
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from tokenwire_workers.loading.checkpoint import Checkpoint
    from tokenwire_workers.loading.hardware import Hardware
    from tokenwire_workers.vision.reader import ImageReader

CPU_PREFILL_TOKENS = 96
GPU_PREFILL_TOKENS = 1024

log = logging.getLogger(__name__)


class ServedModel:
    """Turns claims into generations, and has the decoder that continues them."""

    decoder: Decoder
    metadata: ModelMetadata
    context: int  # the longest sequence that both the model and its cache can hold

    def __init__(self, settings: WorkerSettings) -> None:
        self.name = settings.served_name or settings.model[0]
        self.is_sound: Callable[[], bool] = lambda: True
        self.select_device: Callable[[], None] = lambda: None
        self.is_diffusion = False
        self._vocabulary: Vocabulary | None = None  # if the decoder needed one
        self.images: ImageReader | None = None
        (self._connect_upstream if settings.upstream else self._load_weights)(settings)
        template, reply_format = settings.chat_template, settings.reply_format
        self.text = TextPipeline(
            self.metadata, self.context, template, reply_format, self._vocabulary, self.images
        )
        if not settings.upstream:
            self._warm_up()
        _return_memory()

    @property
    def reads_images(self) -> bool:
        return self.images is not None

    def count(self, claim: Claim) -> int:
        return self.text.count(claim)

    def prepare(self, claim: Claim) -> Generation:
        """The slow part of admitting a request. It runs on the task's thread, not the engine's."""
        self.decoder.check(claim.request)
        prompt_ids, text, constraint = self.text.prepare(claim)
        eos_ids = self.metadata.eos_ids
        generation = Generation(claim, prompt_ids, text, eos_ids, self.context, constraint)
        generation.images = self.text.place_images(claim, prompt_ids)
        self.decoder.restore_counters(generation)
        generation.start(self.fingerprint)
        return generation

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

    def _connect_upstream(self, settings: WorkerSettings) -> None:
        """A model that another server computes. Of the checkpoint, only the metadata is read."""
        from tokenwire_workers.upstream.client import UpstreamClient
        from tokenwire_workers.upstream.decoder import UpstreamDecoder

        self.metadata = metadata = ModelMetadata(settings.model[0])
        if hasattr(metadata.config, "vision_config"):
            self._say_text_only("an upstream engine is sent only tokens")
        client = UpstreamClient(settings, metadata)
        served = client.description
        # Never the URL: replicas of one model must be able to continue each other's replies.
        identity = [metadata.tokenizer.get_vocab(), settings.upstream_fingerprint or served.model]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode())
        self.fingerprint = digest.hexdigest()[:32]
        self.decoder = UpstreamDecoder(client, metadata.sampling_defaults)
        self.context = min(served.context, settings.max_context or served.context)
        self.slots, self.device = settings.max_batch or served.slots, "upstream"
        self._vocabulary = client.vocabulary

    def _load_weights(self, settings: WorkerSettings) -> None:
        """A model that this process computes, with torch."""
        from tokenwire_workers.diffusion.families import recognise
        from tokenwire_workers.loading.checkpoint import Checkpoint
        from tokenwire_workers.loading.hardware import Hardware

        hardware = Hardware(settings)
        checkpoint: Checkpoint
        if family := recognise(settings):
            from tokenwire_workers.diffusion.checkpoint import DiffusionCheckpoint
            from tokenwire_workers.diffusion.decoder import DiffusionDecoder

            if hardware.int8 or hardware.split_context:
                name = "--quantize" if hardware.int8 else "TOKENWIRE_SPLIT_CONTEXT"
                raise SetupError(f"{name} is not for diffusion models")
            checkpoint = DiffusionCheckpoint(settings.model[0], family, settings.max_context)
            self.decoder = DiffusionDecoder(checkpoint, hardware, settings)
            self.context = checkpoint.metadata.context
        else:
            from tokenwire_workers.backends.choice import choose_backend
            from tokenwire_workers.causal.decoder import CausalDecoder
            from tokenwire_workers.causal.worst_step import run_worst_step

            metadata = ModelMetadata(settings.model[0], settings.max_context)
            checkpoint = Checkpoint(metadata, hardware)
            if settings.images == "auto" and getattr(metadata.config, "vision_config", None):
                self._load_tower(checkpoint, hardware, settings)  # before the KV cache takes all
            default_budget = CPU_PREFILL_TOKENS if hardware.is_cpu else GPU_PREFILL_TOKENS
            budget, defaults = settings.prefill_tokens or default_budget, metadata.sampling_defaults
            worst_step = partial(run_worst_step, metadata, hardware.max_batch, budget)
            with hardware.explain_full_memory():
                backend = choose_backend(checkpoint, hardware, settings, worst_step)
            if self.images and self.images.tower.both_ways and backend.name == "plain":
                self._say_text_only("the plain back end can't attend both ways inside an image")
            speculate = settings.speculation == "auto"
            self.decoder = CausalDecoder(backend, defaults, budget, speculate, self.images)
            self.context = min(metadata.context, backend.pages * PAGE)
        self.metadata = checkpoint.metadata
        self.fingerprint = checkpoint.fingerprint + ("-int8" if hardware.int8 else "")
        self.slots, self.device = hardware.max_batch, str(hardware.device)
        self.is_sound, self.is_diffusion = hardware.is_sound, family is not None
        self.select_device = hardware.select_device

    def _load_tower(
        self, checkpoint: "Checkpoint", hardware: "Hardware", settings: WorkerSettings
    ) -> None:
        from tokenwire_workers.backends.interface import Unsupported
        from tokenwire_workers.vision.reader import ImageReader
        from tokenwire_workers.vision.tower import Tower

        try:
            with hardware.explain_full_memory():
                self.images = ImageReader(Tower(checkpoint, hardware), settings.outage_timeout)
        except Unsupported as reason:
            self._say_text_only(str(reason))

    def _say_text_only(self, reason: str) -> None:
        self.images = None
        log.warning("%s is served as text only, since %s", self.name, reason)


def _return_memory() -> None:
    gc.collect()
    if sys.platform == "linux":
        with suppress(AttributeError):  # glibc keeps what loading has freed, unless asked
            ctypes.CDLL(None).malloc_trim(0)
