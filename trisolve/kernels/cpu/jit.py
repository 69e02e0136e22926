"""How every Numba kernel is compiled."""

import os
from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

import numba
from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock

from .cache import KernelCache

# Kernels allocate nothing, so they need no reference counts (_nrt); that shortens compilation.
_FLAGS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

# A fork waits for the compiler's locks, since the child lacks the thread that would release them.
# They are taken in the reverse of this order, which is Numba's own.
if hasattr(os, "register_at_fork"):
    for _lock in ffi.lib._lock._lock, global_compiler_lock._lock:
        os.register_at_fork(
            before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
        )


@cache
def import_late(name: str) -> ModuleType:
    """Import a module on its first use. A fork waits for that as it does for the compiler."""
    with global_compiler_lock:
        return import_module(name)


def _disabled(*_: Any) -> NoReturn:
    raise RuntimeError(
        "NUMBA_DISABLE_JIT is set, and trisolve's kernels exist only as compiled code; "
        "unset it, or set it to 0, before Python starts"
    )


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, release the GIL, and cache on disk where a folder is writable."""
    if numba.config.DISABLE_JIT:
        return _disabled
    dispatcher = numba.njit(**_FLAGS)(function)
    dispatcher._cache = KernelCache(function)
    return dispatcher


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_FLAGS)(function)
