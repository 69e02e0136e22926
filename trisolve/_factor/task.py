"""One numeric step: what it is given and returns, and the call of its kernel on either device."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from .._backends.base import Answer
from .._backends.choose import ops_for
from .._backends.cpu.pauses import resumed
from .._backends.cuda import incomplete as on_gpu
from .._data.arrays import on_device
from .._data.formats import limits
from .._data.indexing import inverted
from .._data.sparsity import rows_of
from .._solve.reading import Source
from .._types import Array, DType, HostArray
from ..kernels.cpu import incomplete
from ..kernels.cpu.digits import Digits
from ..kernels.cpu.pauses import DONE, NOT_FINITE
from .factor_map import FactorMap
from .recipe import Recipe


class Packing(NamedTuple):
    """Where each of a factor's values goes in an array, and which items of that are zeros."""

    slots: Array
    padding: HostArray  # A GPU's plans have none.
    persistent: bool  # Whether the array is to be a plan's own.

    @classmethod
    def of(cls, slots: Array, size: int) -> "Packing":
        """That of a plan with so many values."""
        if size == len(slots):
            return cls(slots, np.empty(0, int), True)
        is_padding = np.ones(size, bool)
        is_padding[slots] = False
        return cls(slots, np.flatnonzero(is_padding), True)

    def new(self, dtype: DType) -> Array:
        array = ops_for(self.slots).empty(
            len(self.slots) + len(self.padding), dtype, self.persistent
        )
        if self.padding.size:
            array[self.padding] = 0
        return array


class Checks(NamedTuple):
    """Questions on A that a GPU has been asked, and what raises if their answers are bad.

    Its factorisation does not wait for them: the answers come with its own.
    """

    answers: Sequence[Answer]
    run: Callable[[], None]


NO_CHECKS = Checks((), lambda: None)


class Task(NamedTuple):
    """One numeric step. ``values`` are A's in double precision, and perhaps scaled.

    A GPU's kernel widens A's own instead, and rounds the factors to their dtype.
    """

    source: Source
    values: Array
    factor_map: FactorMap
    packings: Sequence[Packing]  # Of L and of U.
    recipe: Recipe
    checks: Checks = NO_CHECKS
    ones: HostArray | None = None  # What a vector of ones becomes where the columns are scaled.

    def results(self) -> tuple[Array, Array]:
        """Room for L and U."""
        dtype = (self.source.data if on_device(self.values) else self.values).dtype
        return self.packings[0].new(dtype), self.packings[1].new(dtype)


class Result(NamedTuple):
    lower: Array
    upper: Array | None  # None where U is the adjoint of L, and the method does not form it.
    shift: float | None = None
    replaced: int = 0  # The pivots that were tiny.


@cache
def _digits(precision: DType | None) -> Digits | None:
    if precision is None:
        return None
    found = limits(precision)
    return float(found.eps), float(found.smallest_normal), float(found.max)


def _dropped_sums(task: Task, v: HostArray) -> HostArray:
    """For each row of the factors, v times the entries of A that have no place in them."""
    found, sums = task.factor_map, np.zeros(len(v), task.values.dtype)
    if found.dropped.size:
        values, sides = task.values[found.dropped], (rows_of(task.source), task.source.indices)
        rows, columns = (
            side[found.dropped] if order is None else inverted(order)[side[found.dropped]]
            for side, order in zip(sides, (found.rows, found.order), strict=True)
        )
        np.add.at(sums, rows, values * v[columns])
        if task.recipe.reads_lower is not None:
            np.add.at(sums, columns, values.conj() * v[rows])
    return sums


class _Arguments(NamedTuple):
    """What both kernels of ``incomplete`` take after their state and allowance, in order."""

    values: HostArray
    lower: incomplete.Part
    upper: incomplete.Part
    out: tuple[HostArray, HostArray]
    work: incomplete.Work
    modification: incomplete.Modification | None
    digits: Digits | None

    @classmethod
    def of(cls, task: Task, out: tuple[HostArray, HostArray]) -> "_Arguments":
        found, recipe, dtype = task.factor_map, task.recipe, task.values.dtype
        (below, above), (left, right), n = found.sources, task.packings, found.lower.n
        modification, recent = None, np.empty(min(found.window + n, found.upper.nnz), dtype)
        if recipe.modified:
            ones = next(own for own in (task.ones, found.ones, np.ones(n)) if own is not None)
            modification = (
                recipe.modified,
                ones,
                -_dropped_sums(task, ones),
                np.full(n, -1, np.int32),
            )
        return cls(
            task.values,
            (found.lower.indptr, found.lower.indices, below, left.slots),
            (found.upper.indptr, found.upper.indices, above, right.slots),
            out,
            (np.zeros(n, dtype), recent, found.window - 1),
            modification,
            _digits(recipe.precision),
        )


def run_kernel(
    task: Task,
    out: tuple[Array, Array],
    shift: float = 0.0,
    reading: tuple[bool, float] = (False, 0.0),
    answers: Sequence[Answer] = (),
    floors: incomplete.Floors | None = None,
) -> on_gpu.Verdict:
    """Run the kernel where A lies: Cholesky's if U is the transpose of L, and otherwise LU's."""
    found = task.factor_map
    if found.schedule:
        parts = (found.lower, found.upper), found.sources, (p.slots for p in task.packings), out
        factors, answers = [*map(on_gpu.Factor, *parts)], [*answers, *task.checks.answers]
        verdict = on_gpu.factorise(
            task.source.data, factors, found.flip, found.schedule, answers, shift, reading, floors
        )
        task.checks.run()
        return verdict
    task.checks.run()
    arguments = _Arguments.of(task, out)
    if found.flip is None:
        row, why, _ = resumed(incomplete.lu, 0, *arguments, floors)
        return on_gpu.Verdict(-1 if why == DONE else row, why != NOT_FINITE, -1, False)
    rest = np.empty(found.lower.n, np.int32), shift, reading
    (row, doubt), why, _ = resumed(incomplete.cholesky, (0, False), *arguments, *rest)
    if why == DONE:
        return on_gpu.Verdict(-1, True, -1, doubt)
    return on_gpu.Verdict(row, True, -1, True)  # It has not seen the later rows.
