"""Bringing A into the range of ``factor_precision`` by powers of two, and its factors back."""

from collections.abc import Callable

import numpy as np

from .._backends.cpu.convert import convert
from .._backends.cpu.ops import exponents_of, sizes_of
from .._data.sparsity import rows_of
from .._types import HostArray
from .task import Result, Task

_NONE = -(2**13)  # The exponent of a zero: below all others, whatever their shifts.


def _exponents(values: HostArray) -> HostArray:
    sizes = sizes_of(values)
    return np.where(sizes > 0, exponents_of(sizes), _NONE).astype(np.int16)


def _to_one(exponents: HostArray, groups: HostArray, n: int) -> HostArray:
    """The shift that brings each group's largest entry into [1, 2)."""
    np.maximum.at(largest := np.full(n, _NONE, np.int16), groups, exponents)
    return np.where(largest > _NONE // 2, -largest, 0)


def _shifts(task: Task, hermitian: bool) -> tuple[HostArray, HostArray]:
    """The exponents that scale A's rows and columns. A Hermitian A gets a diagonal in [1, 4).

    Any other gets its rows' and then its columns' largest entries near 1. That can lose a pivot to
    a neighbour in other units, so it is tried from three starts: for units that belong to the rows,
    to both sides, and to the columns. The one that leaves the largest diagonal counts.
    """
    source, diagonal = task.source, _exponents(task.source.to_scipy().diagonal())
    n, present = len(diagonal), diagonal > _NONE
    units = np.where(present, diagonal, 0)
    if hermitian:
        return -(units >> 1), -(units >> 1)
    exponents, rows, found = _exponents(source.data), rows_of(source), []
    for start in 0 * units, -(units >> 1), -units:
        left = _to_one(exponents + start[source.indices], rows, n)
        found.append((left, _to_one(exponents + left[rows], source.indices, n)))
    return max(found, key=lambda pair: (units + pair[0] + pair[1])[present].sum(dtype=int))


def _shifted(values: HostArray, shifts: HostArray) -> HostArray:
    return convert(values, values.dtype, shifts=shifts)


def equilibrated(method: Callable[[Task], Result], task: Task, hermitian: bool) -> Result:
    """Factorise 2^left A 2^right, and give A's own factors. Both are in their sparsities' order."""
    source, (lower, upper, _, order, *_) = task.source, task.factor_map
    left, right = _shifts(task, hermitian)
    values = _shifted(task.values, left[rows_of(source)] + right[source.indices])
    if order is not None:
        left, right = left[order], right[order]
    found = method(task._replace(values=values, ones=np.ldexp(1.0, -right)))
    if hermitian:
        return Result(_shifted(found.lower, -left[rows_of(lower)]), None, found.shift)
    assert found.upper is not None
    return Result(
        _shifted(found.lower, left[lower.indices] - left[rows_of(lower)]),
        _shifted(found.upper, -left[rows_of(upper)] - right[upper.indices]),
    )
