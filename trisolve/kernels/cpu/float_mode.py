"""A thread's floating-point environment: how it rounds, and whether it flushes subnormals."""

from typing import Any

from numba import types

from .intrinsics import I32, Value, call, operation
from .jit import Array, kernel

MODE_WORDS = 32  # Of 64 bits: more than C's ``fenv_t`` takes on any processor.


@operation(lambda mode, name: types.none)
def _call_c(builder: Any, mode: Value, name: Value) -> None:
    call(builder, name.kind.literal_value, I32, [], mode.ir)


@kernel
def copy_mode(mode: Array, to_thread: bool) -> None:
    """From this thread to the array, or back."""
    if to_thread:
        _call_c(mode, "fesetenv")
    else:
        _call_c(mode, "fegetenv")
