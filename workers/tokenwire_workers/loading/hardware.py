"""The device that a worker runs on, and how much of it the worker may use."""

import fcntl
import logging
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil
import torch

from tokenwire.errors import SetupError
from tokenwire.settings import HardwareSettings
from tokenwire_workers.batch import PAGE
from tokenwire_workers.kernels.cpu.thread_pool import ThreadPool

_CPU_CACHE_SHARE = 0.25  # of free memory: the machine has other things to do
_GPU_CACHE_SHARE = 0.8  # of free memory, or less if a dry run shows that steps need more
_MIN_PAGES = 2
_CGROUP = Path("/sys/fs/cgroup")
_DRIVER = Path("/proc/driver/nvidia/version")
_OUT_OF_MEMORY = re.compile("out of memory|(can't|cannot) allocate memory", re.I)
_TOO_LARGE = "choose a smaller or a quantised one, or run it in another engine with --upstream"

log = logging.getLogger(__name__)


def is_quantised(model: Any) -> bool:
    return bool(getattr(model, "is_quantized", False))


class Hardware:
    """Chooses a worker's device, number type and threads, and sizes its KV cache."""

    def __init__(self, settings: HardwareSettings) -> None:
        index, workers = settings.place
        self.device = _find_device(settings.device, index, settings.gpu_locks)
        self.is_cpu = self.device.type == "cpu"
        self.dtype = torch.float32
        # Workers start one by one, so what is free must also do for those still to come.
        self._workers_sharing = workers - index
        self.select_device()
        if self.device.type == "cuda":
            self.dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
            if settings.device in ("auto", "cuda"):
                self._workers_sharing = math.ceil(self._workers_sharing / torch.cuda.device_count())
        if settings.dtype != "auto" and not self.is_cpu:
            self.dtype = getattr(torch, settings.dtype)
        if settings.split_context and self.device.type != "cuda":
            raise SetupError(
                f"TOKENWIRE_SPLIT_CONTEXT is for CUDA, and the device is {self.device}"
            )
        self.int8 = settings.quantize == "int8"
        if self.int8 and not self.is_cpu:
            raise SetupError(f"--quantize is for a CPU, and the device is {self.device}")
        self.split_context = settings.split_context
        self.threads = settings.threads or max(1, _count_cores() // workers)
        self.max_batch = settings.max_batch or (32 if self.is_cpu else 128)
        self._batch_is_set = settings.max_batch is not None
        self._cache_mb = settings.cache_mb
        self._headroom = 0
        torch.set_num_threads(self.threads if self.is_cpu else 1)

    @cached_property
    def thread_pool(self) -> ThreadPool:
        return ThreadPool(self.threads)

    def select_device(self) -> None:
        """For each thread that computes: a new one's current GPU is the first."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def place(self, model: Any) -> torch.dtype:
        """Move a model to the device, and return the type that it computes in."""
        if is_quantised(model):  # its quantiser has placed it, and a cast would ruin it
            return model.get_input_embeddings().weight.dtype  # type: ignore[no-any-return]
        floats = [each for each in model.parameters() if each.is_floating_point()]
        changing = [p for p in floats if (p.device, p.dtype) != (self.device, self.dtype)]
        self.check_room(sum(parameter.numel() for parameter in changing) * self.dtype.itemsize)
        # Not `model.to(dtype)`, which would round buffers such as the rotary frequencies.
        for parameter in changing:
            parameter.data = parameter.data.to(self.device, self.dtype)
        model.to(self.device)
        return self.dtype

    def check_room(self, weight_bytes: int) -> None:
        """Refuse in advance, since a process that fills the main memory is killed with no word."""
        free = self._free_memory()
        swap = psutil.swap_memory().free if self.is_cpu else 0
        # macOS compresses and swaps out other programs on demand, so what is free says little.
        room = psutil.virtual_memory().total if sys.platform == "darwin" else free + swap
        if weight_bytes > room:
            raise SetupError(
                f"the model doesn't fit: its weights need {weight_bytes / 1e9:.1f} GB, and "
                f"{self.device} has {free / 1e9:.1f} GB free; {_TOO_LARGE}"
            )

    @contextmanager
    def explain_full_memory(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, RuntimeError) as error:  # torch has a class for it on a GPU only
            if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
                raise
            advice = "lower TOKENWIRE_CACHE_MB, " if self._cache_mb else ""
            raise SetupError(
                f"the model doesn't fit: {self.device} ran out of memory; {advice}{_TOO_LARGE}"
            ) from None

    def leave_cores_to_kernels(self, model: torch.nn.Module | None = None) -> None:
        """Torch's idle threads spin against ours, so it keeps them only for large weights."""
        if model is None or all(p.numel() < 2**20 for p in model.parameters()):
            torch.set_num_threads(1)

    def keep_room_for(self, step: Callable[[], None]) -> None:
        """Run a step, and keep twice its memory from the cache, since graphs have their own."""
        free, before = self._free_memory(), torch.cuda.memory_reserved(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        try:
            step()
            self._headroom = 2 * (torch.cuda.max_memory_reserved(self.device) - before)
        except torch.OutOfMemoryError:
            self._headroom = free
        if (room := free - self._headroom) <= 0:
            raise SetupError(
                f"the model leaves {self.device} no room for the largest step; lower "
                f"TOKENWIRE_MAX_BATCH and TOKENWIRE_PREFILL_TOKENS, or {_TOO_LARGE}"
            )
        if self._cache_mb and self._cache_mb * 2**20 > room:
            log.warning("steps may run out of memory: lower TOKENWIRE_CACHE_MB to %d", room >> 20)

    def limit_batch(self, slots: int, state_bytes: int) -> None:
        """By default `slots`, or fewer if their states would take over half of the cache."""
        if not self._batch_is_set:
            self.max_batch = max(1, min(slots, self.cache_budget() // (2 * state_bytes)))

    def count_pages(self, page_bytes: int, max_tokens: int, reserved: int = 0) -> int:
        """The size of the KV cache, given the most tokens that can be in use at once."""
        budget = self.cache_budget()
        pages = (budget - reserved) // page_bytes
        if pages < _MIN_PAGES:
            needed = (reserved + _MIN_PAGES * page_bytes) / 2**20
            raise SetupError(
                f"the KV cache needs at least {needed:.2f} MB (TOKENWIRE_CACHE_MB), and has "
                f"{budget / 2**20:.2f} MB"
                + ("" if self._cache_mb else f" beside the model; {_TOO_LARGE}")
            )
        return (
            pages if self._cache_mb else min(pages, max(_MIN_PAGES, math.ceil(max_tokens / PAGE)))
        )

    def cache_budget(self) -> int:
        if self._cache_mb:
            return int(self._cache_mb * 2**20)
        share = _GPU_CACHE_SHARE if self.device.type == "cuda" else _CPU_CACHE_SHARE
        free = self._free_memory() / self._workers_sharing
        return int(max(0, min(free * share, free - self._headroom)))

    def _free_memory(self) -> int:
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
            return torch.cuda.mem_get_info(self.device)[0]
        free = psutil.virtual_memory().available
        with suppress(OSError, ValueError):  # a container's limit, if there is one
            limit = int((_CGROUP / "memory.max").read_text())
            used = psutil.Process().memory_info()
            # A mapped checkpoint counts as shared, and is evicted when the room is needed.
            free = min(free, limit - used.rss + used.shared)
        return free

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
        cause = f": {_why_no_gpu()}" if name.startswith("cuda") and not gpus else ""
        raise SetupError(f"--device: this machine has {', '.join(found)}, got {name!r}{cause}")
    if name == "auto" and _DRIVER.exists():
        log.warning(
            "running on the CPU, though this machine has NVIDIA's driver: %s", _why_no_gpu()
        )
    return torch.device("cpu" if name == "auto" else name)


def _why_no_gpu() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every GPU"
    if not _DRIVER.exists():
        return "no NVIDIA driver is loaded, or this container was given no GPU"
    driver = re.search(r" (\d+)\.\d+", _DRIVER.read_text())
    if driver and int(driver[1]) < 580 and torch.version.cuda.startswith("13."):
        return (
            f"this torch is for CUDA 13, which needs driver 580 or newer, and this is {driver[1]}; "
            "upgrade it, or install a torch built for CUDA 12"
        )
    return f"torch, built for CUDA {torch.version.cuda}, finds no GPU that it can use"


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
