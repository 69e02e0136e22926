"""Carrying out the passes of a Krylov method: the counterpart of ``krylov.cu``.

``instructions`` describes them. A pass takes a chunk of rows at a time through all its updates and
dot products, while the chunk is in the cache. Each chunk has its own partial sums, and those are
added in order, so no result depends on which thread took a chunk.

``vectors`` has a row for each, which is padded with zeros to a multiple of ``BLOCK``. Arithmetic
is in the scalars' dtype.
"""

import math

import numpy as np

from ..._types import Array
from . import instructions as op
from .calls import call_in_turn
from .instructions import ABSENT, COUNT, OPERATION, TARGET, A, B, C
from .intrinsics import keep_loops_rolled, word
from .jit import helper, kernel
from .lanes import WIDTH, conjugated, constant, load, plus_lanes, plus_product, store
from .sliced import Sliced, multiply_rows

BLOCK = 4 * WIDTH  # Four sums at a time hide the latency of each.
CHUNK = 64 * BLOCK
TERMS_AT_ONCE = 8  # The prefetcher loses track of more streams.


@helper
def _combine(v: Array, s: Array, own: Array, begin: int, end: int) -> None:
    stride, zero = v.shape[1], constant(s, 0, WIDTH)
    target, source, count = word(own, TARGET) * stride, word(own, A) * stride, word(own, COUNT)
    vectors, factors, subtracts = word(own, B), word(own, C), word(own, OPERATION) == op.SUBTRACT
    sign = constant(s, -1, 1) if subtracts else constant(s, 1, 1)
    for first in range(0, max(count, 1), TERMS_AT_ONCE):
        stop = min(first + TERMS_AT_ONCE, count)
        for i in range(begin, end, 2 * WIDTH):
            low = high = zero
            if source >= 0:
                low, high = load(v, source + i, s, WIDTH), load(v, source + i + WIDTH, s, WIDTH)
            for k in range(first, stop):
                factor = plus_product(constant(s, 0, 1), sign, load(s, factors + k, s, 1))
                at = (vectors + k) * stride + i
                low = plus_product(low, factor, load(v, at, s, WIDTH))
                high = plus_product(high, factor, load(v, at + WIDTH, s, WIDTH))
            store(v, target + i, low)
            store(v, target + i + WIDTH, high)
        source = target


@helper
def _times(v: Array, s: Array, a: int, b: int) -> Array:
    return plus_product(constant(s, 0, WIDTH), load(v, a, s, WIDTH), load(v, b, s, WIDTH))


@helper
def _plus_terms(total: Array, v: Array, s: Array, a: int, b: int) -> Array:
    return plus_product(total, conjugated(load(v, a, s, WIDTH)), load(v, b, s, WIDTH))


@helper
def _dot(v: Array, s: Array, own: Array, begin: int, end: int) -> Array:
    stride, one = v.shape[1], constant(s, 1, 1)
    a, b, c = word(own, A) * stride, word(own, B) * stride, word(own, C) * stride
    first = second = third = fourth = constant(s, 0, WIDTH)
    if c < 0:
        for i in range(begin, end, BLOCK):
            first = _plus_terms(first, v, s, a + i, b + i)
            second = _plus_terms(second, v, s, a + i + WIDTH, b + i + WIDTH)
            third = _plus_terms(third, v, s, a + i + 2 * WIDTH, b + i + 2 * WIDTH)
            fourth = _plus_terms(fourth, v, s, a + i + 3 * WIDTH, b + i + 3 * WIDTH)
    else:
        for i in range(begin, end, WIDTH):
            left, right = conjugated(_times(v, s, c + i, a + i)), _times(v, s, c + i, b + i)
            first, second = second, plus_product(first, left, right)
    halves = plus_product(first, one, second), plus_product(third, one, fourth)
    return plus_lanes(constant(s, 0, 1), plus_product(halves[0], one, halves[1]))


@helper
def _conclude(code: Array, first: int, stop: int, s: Array, goal: float) -> int:
    """Do a pass's work on scalars, and return the machine's state."""
    for at in range(first, stop):
        own = code[at]
        operation, target, count = word(own, OPERATION), word(own, TARGET), word(own, COUNT)
        a, b = word(own, A), word(own, B)
        if operation == op.UNIT:
            s[target] = 1
        elif operation == op.RATIO:
            for k in range(count):
                s[target + k] = s[a + k] / s[b + k] if s[b + k] != 0 else 0
        elif operation == op.PRODUCT:
            s[target] = s[a] * s[b]
        elif operation == op.NEGATIVE:
            s[target] = -s[a]
        elif operation == op.ROOT:
            s[target] = math.sqrt(s[a].real)
        elif operation == op.INNER:
            s[target] = 0
            for k in range(count):
                s[target] += np.conj(s[a + k]) * s[b + k]
        elif operation == op.SUM:
            for k in range(count):
                s[target + k] = (0 if a == ABSENT else s[a + k]) + (0 if b == ABSENT else s[b + k])
        elif operation == op.REQUIRE:
            if not 0 < s[a].real < math.inf:
                return op.BROKEN
        else:
            steps = np.float64(s[op.STEPS].real).view(np.int64)
            s[op.HISTORY + steps], s[op.STEPS] = s[a], np.int64(steps + 1).view(np.float64)
            if not goal < s[a].real < op.CEILING:
                return op.REPORTED
    return op.RUNNING


@kernel
def run_passes(
    passes: Array,
    repeats: int,
    goal: float,
    chunks: tuple[int, int],
    concludes: bool,
    matrix: Sliced,
    code: Array,
    calls: Array,
    v: Array,
    s: Array,
    partials: Array,
) -> bool:
    """Run the passes on this range of chunks, so many times over. Returns whether it has halted.

    M is ``calls``, with the last vector to spare; if there are none, the caller has applied it.
    Threads that share a pass leave its sums and scalars to a later call that ``concludes``.
    """
    keep_loops_rolled()
    stride, padded = v.shape[1], (len(matrix[0]) - 1 + BLOCK - 1) // BLOCK * BLOCK
    for turn in range(repeats * len(passes)):
        own = passes[turn % len(passes)]
        dots, scalars = word(own, op.DOTS), word(own, op.SCALARS)
        if word(own, op.M_SOURCE) != ABSENT:
            call_in_turn(calls, v, word(own, op.M_SOURCE), word(own, op.M_TARGET))
        for chunk in range(chunks[0], chunks[1]):
            begin, end = chunk * CHUNK, min((chunk + 1) * CHUNK, padded)
            for at in range(word(own, op.UPDATES), dots):
                update = code[at]
                target, a = word(update, TARGET), word(update, A)
                if word(update, OPERATION) == op.MULTIPLY:
                    multiply_rows(matrix, v[a], v[target], s, begin, end)
                elif word(update, OPERATION) == op.TIMES:
                    for i in range(begin, end, WIDTH):
                        found = _times(v, s, a * stride + i, word(update, B) * stride + i)
                        store(v, target * stride + i, found)
                else:
                    _combine(v, s, update, begin, end)
            for at in range(dots, scalars):
                store(partials[chunk], at - dots, _dot(v, s, code[at], begin, end))
        if concludes:
            for at in range(dots, scalars):
                target = word(code[at], TARGET)
                s[target] = 0
                for chunk in range(len(partials)):
                    s[target] += partials[chunk, at - dots]
            state = _conclude(code, scalars, word(own, op.END), s, goal)
            if state != op.RUNNING:
                s[op.HALTED] = np.int64(state).view(np.float64)
                return True
    return False
