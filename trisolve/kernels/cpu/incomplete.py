"""Incomplete Cholesky and LU on any pattern, a row at a time, in one pass over A and the factors.

A ``Part`` is a triangle of the pattern (see ``ordering``): indptr, indices, the offset of each
entry among A's values or ``ZERO``, and its slot in the result. A row is formed in ``dense``, where
updates outside its pattern land too, and are never read. Finished rows of U stay in ``recent``, at
their offset modulo ``window``, for as long as a later row may need them.

``digits`` is None for double precision, or the format of every operation; see ``rounded``. Both
kernels pause. Their state has the next row, which is also the one that breaks down.
"""

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy import uint64 as at_

from ..._types import Array
from .digits import Digits, rounded, unbounded
from .intrinsics import (
    I64,
    Builder,
    Value,
    keep_loops_rolled,
    keep_loops_scalar,
    operation,
    prefetch,
    word,
)
from .jit import helper, kernel
from .lanes import first_lanes, gather, load, minus_rounded_product, store_each, words
from .ordering import SEARCH_PAYS
from .pauses import BREAKDOWN, DONE, NOT_FINITE, PAUSED
from .triangles import Span, find

Part = tuple[Array, Array, Array, Array]
Work = tuple[Array, Array, int]  # dense, recent and window - 1.
# The share of the dropped fill that goes onto the diagonal; v, for which L U v is to be A v; a sum
# for each row, which starts as minus v times A's entries outside the pattern; and for each column,
# the last row that had it.
Modification = tuple[float, Array, Array, Array]
# For each row the least pivot, and what replaces a smaller one. That is negated where it does.
Floors = tuple[Array, Array]

AT_ONCE = 4  # The entries of U that are taken together. ``recent`` has so many to spare.
AHEAD = 32  # The entries by which Cholesky prefetches A, which it reads by columns.
ROUNDING = 4 * np.finfo(np.float64).eps  # A pivot this far below its diagonal is rounding error.


@operation(lambda values, source: values.dtype)
def _value(builder: Builder, values: Value, source: Value) -> ir.Value:
    """values[source], or 0 for ``ZERO``.

    It chooses between two addresses. A branch would often be mispredicted, and a choice between
    two values becomes a masked load, which is slow on some processors.
    """
    address = builder.gep(values.ir, [source.ir])
    name = builder.module.get_unique_name("zero")
    zero = cgutils.global_constant(builder, name, ir.Constant(address.type.pointee, None))
    return builder.load(builder.select(builder.icmp_signed("<", source.ir, I64(0)), zero, address))


@helper
def _work_of(left: int, right: int) -> int:
    """The usual products of a row with so many entries in L and U; ``SEARCH_PAYS`` bounds them.

    To count them would slow the inner loop.
    """
    return (left + 8) * (left + right)


@helper
def _subtract(work: Work, factor: complex, pivots: Span, start: int, digits: Digits | None) -> None:
    """dense -= factor times these entries of U, whose values begin at recent[start].

    A long row goes a few at a time, which takes fewer loads. Lanes past its end change nothing.
    """
    (dense, recent, _), (columns, at, end) = work, pivots
    start -= at
    if digits is None:  # noqa: SIM102 (Numba drops the branch only if it stands alone.)
        if at + 2 * AT_ONCE <= end <= columns.size - AT_ONCE:
            while at < end:
                places = words(columns, at, AT_ONCE)
                old, terms = (
                    gather(dense, 0, places, dense),
                    load(recent, start + at, dense, AT_ONCE),
                )
                new = minus_rounded_product(old, terms, factor)
                store_each(dense, 0, places, first_lanes(new, end - at, old))
                at += AT_ONCE
    while at < end:
        column, product = at_(word(columns, at)), recent[at_(start + at)] * factor
        dense[column] = rounded(dense[column] - rounded(product, digits), digits)
        at += 1


@helper
def _subtract_where(
    wanted: Span, work: Work, factor: complex, pivots: Span, start: int, digits: Digits | None
) -> None:
    """The same in the wanted columns alone, so that a dense row costs its readers little."""
    for at in range(wanted[1], wanted[2]):
        found = find(word(wanted[0], at), pivots)
        if found >= 0:
            _subtract(
                work, factor, (pivots[0], found, found + 1), start + found - pivots[1], digits
            )


@helper
def _compensation(
    row: int,
    spans: tuple[Span, Span],
    u_indptr: Array,
    work: Work,
    modification: Modification,
    digits: Digits | None,
) -> complex:
    """The share of (L U - A) v in a row, over v[row]: of the updates that fell outside its spans.

    ``dense`` holds the row of L. Of a long pivot row, the part that is kept is taken from the sum.
    """
    (dense, recent, wrap), (share, v, sums, marks), (left, right) = work, modification, spans
    for columns, begin, end in spans:
        for at in range(begin, end):
            marks[at_(word(columns, at))] = row
    total, longest = sums[row], SEARCH_PAYS * (left[2] - left[1] + right[2] - right[1] + 4)
    for entry in range(left[1], left[2]):
        k = word(left[0], entry)
        first, stop = word(u_indptr, k), word(u_indptr, k + 1)
        start, dropped = (first & wrap) - first, 0.0
        if stop - first <= longest:
            for at in range(first + 1, stop):
                column = at_(word(right[0], at))
                term = recent[at_(start + at)] * v[column] if marks[column] != row else 0
                dropped = rounded(dropped + term, digits)
        else:
            dropped = sums[k]
            for columns, begin, end in spans:
                for at in range(begin, end):
                    found = find(word(columns, at), (right[0], first + 1, stop))
                    if found >= 0:
                        term = recent[start + found] * v[word(columns, at)]
                        dropped = rounded(dropped - term, digits)
        total = rounded(total + rounded(dense[at_(k)] * dropped, digits), digits)
    return rounded(share * total, digits) / v[row]


@helper
def _add_up(
    row: int, right: Span, work: Work, modification: Modification, digits: Digits | None
) -> None:
    """A finished row of U times v, without its diagonal."""
    (columns, first, end), (_, recent, wrap), (_, v, sums, _) = right, work, modification
    start, sums[row] = (first & wrap) - first, 0
    for at in range(first + 1, end):
        term = recent[at_(start + at)] * v[at_(word(columns, at))]
        sums[row] = rounded(sums[row] + term, digits)


@kernel
def cholesky(
    state: tuple[int, bool],
    allowance: int,
    values: Array,
    lower: Part,
    upper: Part,
    results: tuple[Array, Array],
    work: Work,
    modification: Modification | None,
    digits: Digits | None,
    cursors: Array,
    shift: float,
    reading: tuple[bool, float],
) -> tuple[tuple[int, bool], int, int]:
    """L and U = L^T, with L L^H = A + shift diag(A) on the pattern.

    For an entry (i, j) of U, the sources of ``lower`` are those of a[j, i], and those of ``upper``
    of a[i, j]. ``reading`` says whether both are stored, and how far they may then differ; the
    state also has whether some pair does. cursors[k] is how much of U's row k has been used.
    """
    keep_loops_scalar()
    keep_loops_rolled()
    (indptr, indices, sources, slots), (u_indptr, columns, mirrors, u_slots) = lower, upper
    (dense, recent, wrap), (both, tolerance), (first_row, unequal) = work, reading, state
    wide = unbounded(digits)  # For sums with v, which may span more than the format does.
    spent = 0
    for row in range(first_row, indptr.size - 1):
        if spent >= allowance:
            return (row, unequal), PAUSED, spent
        begin, last = word(indptr, row), word(indptr, row + 1) - 1
        first, end = word(u_indptr, row), word(u_indptr, row + 1)
        spent += _work_of(last - begin, end - first)
        left, right = (indices, begin, last), (columns, first, end)
        own = _value(values, word(sources, first))
        unequal |= not 2 * abs(own.imag) < tolerance * own.real
        pivot = diagonal = rounded(own.real * (1 + shift), digits)
        for at in range(first + 1, end):
            column, value = word(columns, at), _value(values, word(sources, at))
            mirror = _value(values, word(mirrors, at)).conjugate()
            prefetch(values, word(sources, min(at + AHEAD, sources.size - 1)))
            if not both:
                value += mirror
            elif value != mirror:
                other = _value(values, word(sources, word(u_indptr, column))).real
                unequal |= not abs(value - mirror) <= tolerance * np.sqrt(own.real) * np.sqrt(other)
            dense[at_(column)] = rounded(value, digits)

        longest = SEARCH_PAYS * (end - first + 4)
        for at in range(begin, last):
            k = word(indices, at)
            start, used = word(u_indptr, k), word(cursors, k)
            cursors[at_(k)] = used + 1
            pivots = columns, start + used + 1, word(u_indptr, k + 1)
            start = (start & wrap) + used
            results[0][at_(word(slots, at))] = value = recent[at_(start)]
            pivot = rounded(pivot - rounded((value * value.conjugate()).real, digits), digits)
            if modification is not None:
                dense[at_(k)] = value.conjugate()
            if pivots[2] - pivots[1] <= longest:
                _subtract(work, value.conjugate(), pivots, start + 1, digits)
            else:
                _subtract_where(right, work, value.conjugate(), pivots, start + 1, digits)

        if modification is not None:
            dropped = _compensation(row, (left, right), u_indptr, work, modification, wide)
            pivot = rounded(pivot - dropped.real, digits)
        if not ROUNDING * abs(diagonal) < pivot < np.inf:
            return (row, unequal), BREAKDOWN, spent
        root, start = rounded(np.sqrt(pivot), digits), (first & wrap) - first
        results[0][at_(word(slots, last))] = results[1][at_(word(u_slots, first))] = root
        cursors[at_(row)] = 1
        for at in range(first + 1, end):
            value = rounded(dense[at_(word(columns, at))] / root, digits)
            recent[at_(start + at)] = results[1][at_(word(u_slots, at))] = value
        if modification is not None:
            _add_up(row, right, work, modification, wide)
    return (indptr.size - 1, unequal), DONE, spent


@kernel
def lu(
    first_row: int,
    allowance: int,
    values: Array,
    lower: Part,
    upper: Part,
    results: tuple[Array, Array],
    work: Work,
    modification: Modification | None,
    digits: Digits | None,
    floors: Floors | None,
) -> tuple[int, int, int]:
    """A unit L and U, with L U = A on the pattern."""
    keep_loops_scalar()
    keep_loops_rolled()
    (indptr, indices, sources, slots), (u_indptr, columns, u_sources, u_slots) = lower, upper
    dense, recent, wrap = work
    wide = unbounded(digits)  # For sums with v, which may span more than the format does.
    spent = 0
    for row in range(first_row, indptr.size - 1):
        if spent >= allowance:
            return row, PAUSED, spent
        begin, last = word(indptr, row), word(indptr, row + 1) - 1
        first, end = word(u_indptr, row), word(u_indptr, row + 1)
        spent += _work_of(last - begin, end - first)
        left, right, zero = (indices, begin, last), (columns, first, end), 0.0
        for at in range(begin, last):
            dense[at_(word(indices, at))] = rounded(_value(values, word(sources, at)), digits)
        for at in range(first, end):
            dense[at_(word(columns, at))] = rounded(_value(values, word(u_sources, at)), digits)

        longest = SEARCH_PAYS * (last - begin + end - first + 4)
        for at in range(begin, last):
            k = word(indices, at)
            start = word(u_indptr, k)
            pivots, start = (columns, start + 1, word(u_indptr, k + 1)), start & wrap
            factor = rounded(dense[at_(k)] / recent[at_(start)], digits)
            results[0][at_(word(slots, at))] = factor
            zero += factor - factor  # It stays zero for as long as all is finite.
            if modification is not None:
                dense[at_(k)] = factor
            if pivots[2] - pivots[1] <= longest:
                _subtract(work, factor, pivots, start + 1, digits)
            else:
                _subtract_where(left, work, factor, pivots, start + 1, digits)
                _subtract_where(right, work, factor, pivots, start + 1, digits)

        if modification is not None:
            dropped = _compensation(row, (left, right), u_indptr, work, modification, wide)
            dense[row] = rounded(dense[row] - dropped, digits)
        if floors is not None and abs(dense[row].real) + abs(dense[row].imag) < floors[0][row]:
            dense[row], floors[1][row] = rounded(floors[1][row], digits), -floors[1][row]
        results[0][at_(word(slots, last))], start = 1, (first & wrap) - first
        for at in range(first, end):
            value = dense[at_(word(columns, at))]
            recent[at_(start + at)] = results[1][at_(word(u_slots, at))] = value
            zero += value - value
        if modification is not None:
            _add_up(row, right, work, modification, wide)
        if zero != 0 or dense[at_(row)] == 0:
            return row, BREAKDOWN if zero == 0 else NOT_FINITE, spent
    return indptr.size - 1, DONE, spent
