"""How large each stage is, and how a part of one gets a process of its own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

# Tests and comparisons run side by side, since most of their time goes on compiling kernels.
PROCESSES = min(6, max(1, (os.cpu_count() or 1) // 2))


@dataclass(frozen=True)
class Plan:
    """The defaults are for a GPU."""

    results: Path  # the folder for the report and the logs
    scratch: Path  # and that for models
    shape: str  # of the model that is timed, from benchmarks/random_model.py
    device: str = "cuda"
    families: tuple[str, ...] = ("qwen3", "qwen3_moe", "gpt_oss", "gemma4", "qwen3_5", "nemotron3")
    unit: int = 400  # tokens in a compared reply. Prompts have up to three times as many
    streams: tuple[int, ...] = (1, 32, 128)
    contexts: tuple[int, ...] = (8000, 32000)
    reply_tokens: int = 64
    rounds: int = 3

    @classmethod
    def rehearsal(cls, results: Path, scratch: Path) -> "Plan":
        sizes = {"unit": 20, "streams": (1, 4), "contexts": (100,), "reply_tokens": 4, "rounds": 1}
        return cls(results, scratch, "tiny", "pretended", ("qwen3", "qwen3_5"), **sizes)

    @property
    def is_rehearsal(self) -> bool:
        return self.device != "cuda"

    @property
    def settings(self) -> dict[str, Any]:
        """Of the large model's worker. On a GPU they are those that a user gets."""
        small = {"max_batch": 4, "max_context": 128, "prefill_tokens": 32}
        return {"device": self.device} | (small if self.is_rehearsal else {})

    def gpu(self) -> AbstractContextManager[None]:
        if not self.is_rehearsal:
            return nullcontext()
        return import_module("tests.support.pretended_gpu").pretended_gpu()

    def apart(self, function: str, *arguments: Any) -> Any:
        """Call one of in_process.py in a new process, whose memory and CUDA errors end with it."""
        # A fork has its imports made already, and may not use CUDA if they have.
        context = multiprocessing.get_context("forkserver" if self.is_rehearsal else "spawn")
        with ProcessPoolExecutor(1, context) as pool:
            return pool.submit(_call, function, self, *arguments).result()


def _call(function: str, *arguments: Any) -> Any:
    return getattr(import_module("benchmarks.gpu_check.in_process"), function)(*arguments)
