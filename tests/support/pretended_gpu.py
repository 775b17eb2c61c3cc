"""Runs the CUDA path on a CPU, as far as that can be done.

A graph is recorded operation by operation, and replayed on the same tensors with no Python between,
so it freezes what a real one would. What would wait for a GPU is noticed. The Triton kernels are
replaced by plain torch, against which test_without_a_gpu.py checks them.
"""

import importlib
import importlib.util
import pkgutil
import sys
import threading
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.support.scan import plain_scan
from tokenwire_workers.backends import graphs
from tokenwire_workers.batch import PAGE
from tokenwire_workers.kernels import cuda as kernels
from tokenwire_workers.loading import hardware

aten = torch.ops.aten

WAITED = "called a synchronizing CUDA operation"  # torch's words
FREE_BYTES = 2**30
_thread = threading.local()
_ROWS = (1, 4, 16, 64)  # fewer graphs than a GPU gets, to save time


class Device(str):
    """Torch takes it for the CPU, and the worker for a GPU."""

    type = "cuda"


def attend(q, keys, values, blocks, positions, pages, params, sinks, multiprocessors=0):
    out, kv_heads = q.new_zeros(q.shape), keys.shape[1]
    for first, count, table in blocks[blocks[:, 1] > 0].tolist():
        own = positions[first : first + count]
        seen = torch.arange(max(0, own[0] - params.window + 1) if params.window else 0, own[-1] + 1)
        slots = pages[table + seen // PAGE] * PAGE + seen % PAGE
        grouped = q[first : first + count].float().unflatten(1, (kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys[slots].float()) * params.scale
        if params.softcap:
            scores = torch.tanh(scores / params.softcap) * params.softcap
        age = own[:, None] - seen
        scores.masked_fill_((age < 0) | (age >= (params.window or 2**62)), -torch.inf)
        mass = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            mass = mass.logaddexp(sinks.float().view(kv_heads, -1, 1, 1))
        attended = torch.einsum("hgqk,khd->qhgd", (scores - mass).exp(), values[slots].float())
        out[first : first + count] = attended.flatten(1, 2)
    return out


def rotate(states, cos, sin, norms, epsilon):
    x = states.float()
    if norms is not None:
        x = x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * norms
    first, second = x.chunk(2, -1)
    states.copy_(x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None])


STAND_INS = {"attention.attend": attend, "rotary.rotate": rotate, "scan.scan": plain_scan}


class Operations(TorchDispatchMode):
    """Lists what a GPU would be asked to do, and calls `on_wait` for what would wait for it."""

    current = None

    def __init__(self, on_wait):
        super().__init__()
        self.calls, self.on_wait = [], on_wait

    @contextmanager
    def watching(self):
        with patch.object(Operations, "current", self), _HostCopies(self.on_wait), self:
            yield self

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is not aten.rms_norm.default:  # one kernel on CUDA, and several on a CPU
            with self:
                if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if _waits(function, args, kwargs):
            self.on_wait()
        result = function(*args, **kwargs)
        self.calls.append((function, args, kwargs, result))
        return result

    @property
    def launches(self):
        """The names of those that touch memory."""
        idle = (aten._unsafe_view.default, aten.new_empty.default, aten.empty.memory_format)
        called = (function for function, *_ in self.calls)
        return [f.__name__ for f in called if f not in idle and not getattr(f, "is_view", False)]


def _waits(function, args, kwargs):
    if function is aten.index.Tensor or function is aten.index_put_.default:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    by_data = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(by_data & set(function.tags)) and not kwargs.get("output_size")


class _HostCopies(TorchFunctionMode):
    """On a CPU these copy nothing, so they never reach the dispatcher."""

    def __init__(self, on_wait):
        super().__init__()
        self.on_wait, self.has_downloaded = on_wait, False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_upload = function is torch.tensor and kwargs.get("device") is not None
        # After a download, there is no telling which tensors are the host's.
        is_read = function in (torch.Tensor.tolist, torch.Tensor.numpy) and not self.has_downloaded
        if is_upload or is_read or function is torch.Tensor.cpu:
            self.on_wait()
        self.has_downloaded |= function is torch.Tensor.cpu
        return function(*args, **kwargs)


def as_one_launch(kernel):
    @wraps(kernel, updated=())
    def launch(*args, **kwargs):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            result = kernel(*args, **kwargs)
        if Operations.current:
            Operations.current.calls.append((launch, args, kwargs, result))
        return result

    return launch


def refuse_to_wait():
    raise RuntimeError(WAITED)


class Graph:
    """Stands in for `torch.cuda.CUDAGraph`."""

    @contextmanager
    def capture(self, pool):
        with Operations(refuse_to_wait).watching() as self.operations:
            yield

    def pool(self):
        return id(self)

    def replay(self):
        assert hasattr(_thread, "device"), "this thread has not selected the worker's GPU"
        for function, args, kwargs, recorded in self.operations.calls:
            if not getattr(function, "is_view", False):
                result = function(*args, **kwargs)
                for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                    if old is not new:
                        old.copy_(new)


def _import_kernels():
    """Triton is off the path, and a false one must not stay where torch would find it."""
    triton = MagicMock(jit=lambda kernel=None, **options: kernel or (lambda kernel: kernel))
    false = {"triton": triton, "triton.language": triton.language}
    false = {} if importlib.util.find_spec("triton") else false
    sys.modules.update(false)
    try:
        for module in pkgutil.iter_modules(kernels.__path__):
            importlib.import_module(f"{kernels.__name__}.{module.name}")
    finally:
        for name in false:
            del sys.modules[name]


@contextmanager
def pretended_gpu(stand_ins=STAND_INS):
    """Within this, a worker that asks for the device `pretended` finds an H100."""
    _import_kernels()
    debugging, find_device = ExitStack(), hardware._find_device

    def set_sync_debug_mode(mode):
        debugging.close()
        on_wait = {"error": refuse_to_wait, "warn": lambda: warnings.warn(WAITED, stacklevel=1)}
        if mode != "default":
            debugging.enter_context(Operations(on_wait[mode]).watching())

    def find(name, *rest):
        return Device("cpu") if name == "pretended" else find_device(name, *rest)

    def returning(value):
        return lambda *arguments: value

    cuda = {"set_device": partial(setattr, _thread, "device")}
    cuda |= dict.fromkeys(
        ("synchronize", "current_stream", "reset_peak_memory_stats"), returning(None)
    )
    cuda |= dict.fromkeys(("memory_reserved", "max_memory_reserved"), returning(0))
    cuda |= {"CUDAGraph": Graph, "graph": Graph.capture, "stream": nullcontext}
    cuda |= {"set_sync_debug_mode": set_sync_debug_mode, "is_bf16_supported": returning(True)}
    cuda |= {"mem_get_info": returning((FREE_BYTES, FREE_BYTES))}
    cuda |= {"get_device_capability": returning((9, 0))}
    cuda |= {"get_device_properties": returning(SimpleNamespace(multi_processor_count=4))}
    with ExitStack() as patches:
        patches.enter_context(patch.multiple(torch.cuda, **cuda))
        patches.enter_context(patch.object(hardware, "_find_device", find))
        patches.enter_context(patch.object(graphs, "_ROWS", _ROWS))
        patches.enter_context(patch.object(torch.Tensor, "is_cpu", False))
        for name, stand_in in stand_ins.items():
            patches.enter_context(patch(f"{kernels.__name__}.{name}", as_one_launch(stand_in)))
        yield
