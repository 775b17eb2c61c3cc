"""The device that a worker runs on, and how much of it the worker may use."""

import fcntl
import math
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil
import torch

from tokenwire.errors import SetupError
from tokenwire.settings import HardwareSettings
from tokenwire_workers.batch import PAGE
from tokenwire_workers.kernels.cpu.thread_pool import ThreadPool

_CPU_CACHE_SHARE = 0.25  # of free memory: the machine has other things to do
_GPU_CACHE_SHARE = 0.8  # of free memory: activations and logits need the rest
_MIN_PAGES = 2
_CGROUP = Path("/sys/fs/cgroup")


class Hardware:
    """Chooses a worker's device, number type and threads, and sizes its KV cache."""

    def __init__(self, settings: HardwareSettings) -> None:
        index, workers = settings.place
        self.device = _find_device(settings.device, index, settings.gpu_locks)
        self.is_cpu = self.device.type == "cpu"
        self.dtype = torch.float32
        # Workers start one by one, so what is free must also do for those still to come.
        self._workers_sharing = workers - index
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            self.dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
            if settings.device in ("auto", "cuda"):
                self._workers_sharing = math.ceil(self._workers_sharing / torch.cuda.device_count())
        if settings.dtype != "auto" and not self.is_cpu:
            self.dtype = getattr(torch, settings.dtype)
        self.threads = settings.threads or max(1, _count_cores() // workers)
        self.max_batch = settings.max_batch or (32 if self.is_cpu else 128)
        self._cache_mb = settings.cache_mb
        torch.set_num_threads(self.threads if self.is_cpu else 1)

    @cached_property
    def thread_pool(self) -> ThreadPool:
        return ThreadPool(self.threads)

    def place(self, model: torch.nn.Module) -> None:
        # Not `model.to(dtype)`, which would round buffers such as the rotary frequencies.
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(self.device, self.dtype)
        model.to(self.device)

    def leave_cores_to_kernels(self, model: torch.nn.Module | None = None) -> None:
        """Torch's idle threads spin against ours, so it keeps them only for large weights."""
        if model is None or all(p.numel() < 2**20 for p in model.parameters()):
            torch.set_num_threads(1)

    def count_pages(self, page_bytes: int, max_tokens: int) -> int:
        """The size of the KV cache, given the most tokens that can be in use at once."""
        if self._cache_mb:
            pages = int(self._cache_mb * 2**20) // page_bytes
        else:
            affordable = int(self._cache_budget() / self._workers_sharing) // page_bytes
            pages = min(affordable, max(_MIN_PAGES, math.ceil(max_tokens / PAGE)))
        if pages < _MIN_PAGES:
            needed = _MIN_PAGES * page_bytes / 2**20
            raise SetupError(f"the KV cache needs at least {needed:.2f} MB (TOKENWIRE_CACHE_MB)")
        return pages

    def _cache_budget(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self.device)[0] * _GPU_CACHE_SHARE
        free = psutil.virtual_memory().available
        with suppress(OSError, ValueError):  # a container's limit, if there is one
            limit = int((_CGROUP / "memory.max").read_text())
            free = min(free, limit - psutil.Process().memory_info().rss)
        return free * _CPU_CACHE_SHARE

    def is_sound(self) -> bool:
        """After some CUDA errors every later call fails too, until the process restarts."""
        if self.device.type == "cuda":
            try:
                torch.cuda.synchronize(self.device)
            except RuntimeError:
                return False
        return True


def _find_device(name: str, index: int, locks: Path | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name in ("auto", "cuda") and gpus:
        return torch.device("cuda", lock_a_gpu(locks, gpus) if locks else index % gpus)
    found = ["cpu", *(f"cuda:{gpu}" for gpu in range(gpus))]
    found += ["mps"] if torch.backends.mps.is_available() else []
    if name != "auto" and name not in found:
        raise SetupError(f"--device: this machine has {', '.join(found)}, got {name!r}")
    return torch.device("cpu" if name == "auto" else name)


def lock_a_gpu(folder: Path, gpus: int) -> int:
    """For replicas that are started alike and see the same GPUs. The lock ends with the process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for gpu in range(gpus):
            lock = os.open(folder / f"gpu-{gpu}.lock", os.O_CREAT | os.O_RDWR)
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return gpu
            os.close(lock)
    except OSError as error:
        raise SetupError(f"TOKENWIRE_GPU_LOCKS: {error}") from None
    raise SetupError(f"every GPU has a worker already; this machine has {gpus}")


def _count_cores() -> int:
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # a container's quota, if there is one
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, max(1, quota // period))
    return cores
