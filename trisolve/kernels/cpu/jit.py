"""How every Numba kernel is compiled."""

from collections.abc import Callable
from typing import Any

import numba
from numpy.typing import NDArray

Array = NDArray[Any]

# Kernels allocate nothing, so they need no reference counts (_nrt); that shortens compilation.
_FLAGS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, release the GIL, and cache on disk where a folder is writable."""
    try:
        return numba.njit(cache=True, **_FLAGS)(function)
    except RuntimeError:  # Neither the installation nor the user's cache folder can be written.
        return numba.njit(**_FLAGS)(function)


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_FLAGS)(function)
