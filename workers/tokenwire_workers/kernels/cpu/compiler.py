"""How CPU kernels are compiled, and the vector shapes that suit this processor."""

import hashlib
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numba
import numba.extending
from numba.core.codegen import get_host_cpu_features

from tokenwire_workers import batch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _features() -> list[str]:
    features = numba.config.CPU_FEATURES
    if features is None:
        # Not LLVM's list: Numba takes AVX out for some virtual machines, and on request.
        features = get_host_cpu_features()
    return str(features).split(",")


FEATURES = _features()  # that kernels are compiled for, such as "+avx2"
HAS_FLOAT16 = "+f16c" in FEATURES or platform.machine() in ("arm64", "aarch64")

# A tile's sums must fit in the vector registers, with room to spare. It is ROWS rows of one panel
# of PANEL outputs, or WIDE_ROWS rows of WIDE panels.
ROWS, PANEL, WIDE_ROWS = (8, 32, 4) if "+avx512f" in FEATURES else (6, 16, 2)
WIDE = 3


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
