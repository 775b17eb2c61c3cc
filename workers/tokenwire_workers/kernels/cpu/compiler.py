"""How CPU kernels are compiled, and the vector shapes that suit this processor."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import llvmlite.binding
import numba
import numba.extending

from tokenwire_workers import batch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _has_avx512() -> bool:
    features = numba.config.CPU_FEATURES
    if features is None:
        features = llvmlite.binding.get_host_cpu_features().flatten()
    return "+avx512f" in features


# A tile of ROWS by PANEL accumulators must fit in the vector registers, with room to spare.
ROWS, PANEL = (8, 32) if _has_avx512() else (6, 16)


def cache_folder() -> str:
    """A folder of compiled kernels for each version of their source."""
    # Numba notices a change only in a kernel's own file, and not in what the kernel calls.
    # The kernels also compile in the page size and the fields of `Layout`.
    paths = [*sorted(Path(__file__).parent.glob("*.py")), Path(batch.__file__)]
    sources = b"".join(path.read_bytes() for path in paths)
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    root = os.environ.get("NUMBA_CACHE_DIR") or Path(home, "tokenwire", "kernels")
    return str(Path(root, hashlib.sha256(sources).hexdigest()[:16]))


numba.config.CACHE_DIR = cache_folder()


def kernel(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Compile without the GIL and without fast-math, which would reorder sums."""
    # `_nrt` is Numba's only switch for reference counts, on which threads would contend.
    # In return, a kernel can't allocate.
    options = {"nogil": True, "cache": True, "error_model": "numpy", "_nrt": False}
    return cast(Callable[Parameters, Result], numba.njit(**options)(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """A function for kernels to call, given as its signature and the LLVM code that it emits."""
    return cast(Callable[..., Any], numba.extending.intrinsic(definition))
