"""The host's factorisation: the call of ``kernels/cpu/incomplete.py``."""

from functools import cache

import numpy as np

from ..._data.arrays import packed
from ..._data.formats import FLOAT64, limits, promote
from ..._data.indexing import taken
from ..._data.sparsity import Sparsity, entry_at
from ..._types import DType, HostArray
from ...kernels.cpu import incomplete
from ...kernels.cpu.digits import Digits
from ...kernels.cpu.pauses import DONE, NOT_FINITE
from ..base import Task, Verdict
from .pauses import resumed


def schedule(lower: Sparsity, upper: Sparsity, *_: object) -> int:
    """The host takes rows in their own order, so it needs only the kernel's ``window``.

    That is a power of two above the entries of U that lie between a row and its oldest pivot.
    """
    oldest = taken(upper.indptr, taken(lower.indices, lower.indptr[:-1]))
    return 1 << int(np.subtract(upper.indptr[1:], oldest, oldest).max(initial=0)).bit_length()


def row_out_of_range(sparsity: Sparsity, data: HostArray) -> int:
    """The first row of a triangle with an Inf, a NaN, or a zero on the diagonal; or -1."""
    broken, diagonal = ~np.isfinite(data), sparsity.diagonal_offsets
    broken[diagonal[data[diagonal] == 0]] = True
    return entry_at(sparsity, int(broken.argmax()))[0] if broken.any() else -1


@cache
def _digits(precision: DType | None) -> Digits | None:
    if precision is None:
        return None
    found = limits(precision)
    return float(found.eps), float(found.smallest_normal), float(found.max)


def _eliminate(task: Task, results: tuple[HostArray, HostArray]) -> Verdict:
    """Run the kernel, into results in double precision."""
    dtype, n, window = results[0].dtype, task.lower.sparsity.n, task.schedule
    parts = [(*own.sparsity.csr[:2], own.sources, own.slots) for own in (task.lower, task.upper)]
    recent = np.zeros(min(window + n, task.upper.sparsity.nnz) + incomplete.AT_ONCE, dtype)
    work = np.zeros(n, dtype), recent, window - 1
    for part, result in zip((task.lower, task.upper), results, strict=True):
        result[part.slots[part.sparsity.nnz :]] = 0
    modification = None
    if task.modification:
        share, v, lost = task.modification
        sums = -(np.zeros(n, dtype) if lost is None else lost)
        modification = share, np.ones(n) if v is None else v, sums, np.full(n, -1, np.int32)
    both = packed(task.values, dtype), *parts, results, work, modification, _digits(task.precision)
    if task.flip is None:
        row, why, _ = resumed(incomplete.lu, 0, *both, task.floors)
        return Verdict(-1 if why == DONE else row, why != NOT_FINITE, -1, False)
    rest = np.empty(n, np.int32), task.shift, (task.has_both, task.tolerance)
    (row, doubt), why, _ = resumed(incomplete.cholesky, (0, False), *both, *rest)
    if why == DONE:
        return Verdict(-1, True, -1, doubt)
    return Verdict(row, True, -1, True)  # It has not seen the later rows.


def factorise(task: Task) -> Verdict:
    """Results in single precision are rounded afterwards, so that one kernel serves both."""
    lower, upper, double = task.lower, task.upper, promote(task.values.dtype, FLOAT64)
    if task.values.dtype == double:
        return _eliminate(task, (lower.result, upper.result))
    wide = np.empty(len(lower.result), double), np.empty(len(upper.result), double)
    if (verdict := _eliminate(task, wide)).breakdown >= 0:
        return verdict
    with np.errstate(all="ignore"):
        lower.result[:], upper.result[:] = wide
    for part in (lower, upper) if task.flip is None else (lower,):
        pivots = taken(part.result, taken(part.slots, part.sparsity.diagonal_offsets))
        if not (np.isfinite(part.result).all() and pivots.all()):
            row = row_out_of_range(part.sparsity, taken(part.result, part.slots))
            return verdict._replace(out_of_range=row)
    return verdict
