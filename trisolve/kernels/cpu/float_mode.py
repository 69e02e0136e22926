"""A thread's floating-point environment: how it rounds, and whether it flushes subnormals."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .intrinsics import I32, Value, operation
from .jit import Array, kernel

MODE_WORDS = 32  # Of 64 bits: more than C's ``fenv_t`` takes on any processor.


@operation(lambda mode, name: types.none)
def _call_c(builder: Any, mode: Value, name: Value) -> None:
    signature = ir.FunctionType(I32, [mode.ir.type])
    function = cgutils.get_or_insert_function(builder.module, signature, name.kind.literal_value)
    builder.call(function, [mode.ir])


@kernel
def copy_mode(mode: Array, to_thread: bool) -> None:
    """From this thread to the array, or back."""
    if to_thread:
        _call_c(mode, "fesetenv")
    else:
        _call_c(mode, "fegetenv")
