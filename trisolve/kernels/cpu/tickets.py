"""How the threads of one solve share its tiles: by ticket, with a done flag for each.

Ticket t may be taken once the first ``needs[t]`` tickets are done. A thread waits before it takes
a ticket, and never while it holds one. So whoever holds the earliest unfinished ticket is solving
it, any number of threads finishes, and a thread that waits or starts late holds nobody up. A flag
is stored with release and loaded with acquire, which orders the plain accesses to x.
"""

import sys

import numpy as np
from llvmlite import ir
from numba import types

from ..._types import Array
from .intrinsics import I32, I64, Builder, Value, call, operation, word
from .jit import helper

# ``progress`` starts as int64 zeros: the next ticket, and a cache line on, the done flags.
NEXT, DONE = 0, 8
ALONE = np.empty(0, np.int64)  # The ``progress`` of a solve without helpers.
PATIENCE = 256  # A thread gives way so many times, which outlasts a tile, before it gives up.
NONE_LEFT, NOT_READY = -1, -2


@operation(lambda progress, at: types.int64)
def _acquire(builder: Builder, progress: Value, at: Value) -> ir.Value:
    return builder.load_atomic(builder.gep(progress.ir, [at.ir]), "acquire", 8)


@operation(lambda progress, ticket: types.boolean)
def _claim(builder: Builder, progress: Value, ticket: Value) -> ir.Value:
    following = builder.add(ticket.ir, I64(1))
    outcome = builder.cmpxchg(
        builder.gep(progress.ir, [I64(NEXT)]), ticket.ir, following, "monotonic"
    )
    return builder.extract_value(outcome, 1)


@operation(lambda progress, ticket: types.none)
def mark_done(builder: Builder, progress: Value, ticket: Value) -> None:
    flag = builder.gep(progress.ir, [builder.add(ticket.ir, I64(DONE))])
    builder.store_atomic(I64(1), flag, "release", 8)


@operation(lambda: types.none)
def _give_way(builder: Builder) -> None:
    call(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", I32, [])


@helper
def take_ticket(progress: Array, needs: Array, seen: int) -> tuple[int, int]:
    """A ticket that is ready, or why there is none; and how many this thread has ``seen`` done."""
    waits = 0
    while waits < PATIENCE:
        ticket = _acquire(progress, NEXT)
        if ticket == needs.size:
            return NONE_LEFT, seen
        while seen < ticket and _acquire(progress, DONE + seen):
            seen += 1
        if seen < word(needs, ticket):
            waits += 1
            _give_way()
        elif _claim(progress, ticket):
            return ticket, seen
    return NOT_READY, seen
