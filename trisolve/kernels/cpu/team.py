"""The sentinel protocol between CPU threads: ticket, fill, wait.

``team`` is two int64 counters, a cache line apart, that belong to one solve. Whoever claims a tile
fills its part of x with the sentinel, which also draws those lines into its cache. A thread only
ever waits for a tile with an earlier ticket, which a running thread holds, so any number of threads
finishes, however late some of them start.
"""

import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .emit import component
from .intrinsics import I1, I32, I64, Value, operation
from .jit import Array, helper

TICKET, FILLED, COUNTERS = 0, 8, 16


@operation(lambda team, counter: types.int64)
def advance(builder: Any, team: Value, counter: Value) -> Any:
    """Add one to a counter and return its former value."""
    return builder.atomic_rmw("add", builder.gep(team.ir, [counter.ir]), I64(1), "acq_rel")


@operation(lambda team, counter: types.int64)
def _count(builder: Any, team: Value, counter: Value) -> Any:
    return builder.load_atomic(builder.gep(team.ir, [counter.ir]), "acquire", 8)


@operation(lambda: types.none)
def _give_way(builder: Any) -> None:
    name = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
    builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(I32, []), name), [])


@operation(lambda x, at: types.boolean)
def _is_nan_exact(builder: Any, x: Value, at: Value) -> Any:
    """Whether x[at], or either half of it, holds the sentinel, compared at x's own width."""
    width = component(x.kind.dtype).bitwidth
    bits = ir.IntType(width)
    address = builder.bitcast(builder.gep(x.ir, [at.ir]), bits.as_pointer())
    found = I1(0)
    for part in range(x.kind.dtype.bitwidth // width):
        seen = builder.load_atomic(builder.gep(address, [I32(part)]), "monotonic", width // 8)
        found = builder.or_(found, builder.icmp_unsigned("==", seen, bits(-1)))
    return found


@operation(lambda x, first, count: types.none)
def _fill(builder: Any, x: Value, first: Value, count: Value) -> None:
    size = builder.mul(count.ir, I64(x.kind.dtype.bitwidth // 8))
    cgutils.memset(builder, builder.gep(x.ir, [first.ir]), size, 0xFF)


@helper
def open_tile(team: Array, tile: int, x: Array, first: int, count: int) -> None:
    """Fill a tile's rows; on return every earlier tile is filled too, and so may be polled."""
    _fill(x, first, count)
    while _count(team, FILLED) < tile:
        _give_way()
    advance(team, FILLED)


@helper
def wait_for(x: Array, at: int) -> None:
    while _is_nan_exact(x, at):
        _give_way()
