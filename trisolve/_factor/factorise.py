"""From a user's matrix to a method's factors on a given structure."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.linalg import LinAlgError

from .._backends.base import Answer, Backend
from .._backends.choose import backend_at, ops_for
from .._data.arrays import array_module, to_host
from .._data.maps import EntryMap
from .._data.progress import announce
from .._data.sparsity import Sparsity, entry_at, rows_of
from .._data.triangle import Triangle
from .._data.validation import few_entries, first_missing, working_dtype
from .._solve.reading import Source, read_matrix
from .._types import Array, DType, HostArray, Matrix
from .factor_map import FactorMap, ignored
from .faults import FactorError, out_of_range
from .methods import METHODS
from .narrow import equilibrated
from .recipe import REGULARISE, Recipe
from .task import NO_CHECKS, Checks, Packing, Result, Task


class Report(NamedTuple):
    """What a factorisation met."""

    shift: float | None = None
    underflows: int = 0  # The entries that ``factor_precision`` left zero.
    replaced: int = 0  # The pivots that were tiny.
    instability: float | None = None  # Of an incomplete LU, once it has been applied.


class Factors(NamedTuple):
    lower: Triangle
    upper: Triangle | None  # None stands for the adjoint of the lower one.
    report: Report = Report()

    @property
    def triangles(self) -> list[Triangle]:
        return [self.lower, self.upper] if self.upper else [self.lower]


def refuse_empty(entries: sp.coo_array, reads_lower: bool | None = None) -> None:
    """Raise for a row or a column of zeros, which no method copes with. No entry is a duplicate."""
    rows, columns = (index[entries.data != 0] for index in entries.coords)
    if reads_lower is not None:
        read = rows >= columns if reads_lower else rows <= columns
        rows = columns = np.concatenate([rows[read], columns[read]])
    for name, indices in ("row", rows), ("column", columns):
        if (empty := first_missing(indices)) < entries.shape[0]:
            raise LinAlgError(f"{name} {empty} of A is empty, so A is singular; {REGULARISE}")


def source_of(A: Matrix, recipe: Recipe, backend: Backend) -> Source:
    """A in the form that the methods read, and where they do. It may share A's arrays."""
    if (few := few_entries(A)) is not None:
        refuse_empty(few, recipe.reads_lower)
    source = read_matrix(A, backend_at(None) if recipe.needs_host else backend)
    if not source.data.size:  # The kernels read a first value, whether they need it or not.
        refuse_empty(source.to_scipy().tocoo())
    return source


def refuse_unread(source: Source, recipe: Recipe, is_read: Answer) -> None:
    """Raise if all of A's nonzeros off the diagonal lie in the triangle that ``lower`` ignores.

    Nearly always the factor map's probe settles it: ``is_read`` says whether that is a nonzero.
    """
    if (side := recipe.reads_lower) is None or is_read:
        return
    nonzero = (source.in_double() != 0) & (source.indices != rows_of(source))
    if nonzero.any() and not (nonzero & ~ignored(source, side)).any():
        raise LinAlgError(
            f"A's nonzeros off the diagonal all lie in the triangle that lower={side} ignores, so "
            f"M would be a diagonal; build it with lower={not side}, or pass A.T.conj()"
        )


def _unpacked(sparsity: Sparsity) -> Packing:
    slots = array_module(sparsity.indices).arange(sparsity.nnz, dtype=sparsity.offset_dtype)
    return Packing(slots, np.empty(0, int), persistent=False)


def _report(result: Result) -> Report:
    return Report(result.shift, replaced=result.replaced)


def _finished(sparsity: Sparsity, data: Array, dtype: DType, rows: HostArray | None) -> Triangle:
    ops, dtype, offsets = ops_for(data), working_dtype(dtype), sparsity.diagonal_sources
    data = ops.packed(data, dtype)
    if ops.has_nonfinite(data) or ops.has_zero(ops.gather(data, EntryMap(offsets), dtype)):
        data, offsets = to_host(data), to_host(offsets)
        broken = ~np.isfinite(data)
        broken[offsets[data[offsets] == 0]] = True
        row = entry_at(sparsity, int(broken.argmax()))[0]
        raise out_of_range(row if rows is None else int(rows[row]), dtype)
    return Triangle(sparsity, data, dtype)


def finished(
    sparsities: list[Sparsity], result: Result, dtype: DType, rows: HostArray | None
) -> Factors:
    """The factors in A's own dtype, or in float32 if that is narrower. One sparsity means no U."""
    with np.errstate(all="ignore"):
        lower, upper = _finished(sparsities[0], result.lower, dtype, rows), None
        if sparsities[1:] and result.upper is not None:
            upper = _finished(sparsities[1], result.upper, dtype, rows)
    return Factors(lower, upper, _report(result))


def _attempt(
    source: Source, factor_map: FactorMap, recipe: Recipe, scale: bool, checks: Checks = NO_CHECKS
) -> Factors:
    method, sparsities = METHODS[recipe.method], [factor_map.lower, factor_map.upper]
    source, packings = factor_map.scaled(source), [*map(_unpacked, sparsities)]
    task = Task(source, source.in_double(), factor_map, packings, recipe, checks)
    with np.errstate(all="ignore"):  # ``finished`` reports what left the range.
        if scale and recipe.precision is not None and factor_map.scales is None:
            result = equilibrated(method.run, task, method.hermitian)
        else:
            result = method.run(task)
    sparsities = sparsities[: 1 if method.hermitian else 2]
    is_final = recipe.precision is None and result.lower.dtype == working_dtype(source.dtype)
    if method.takes_packings and is_final:  # The kernel has checked what it wrote.
        lower, *upper = map(partial(Triangle, dtype=result.lower.dtype), sparsities, result[:2])
        return Factors(lower, upper[0] if upper else None, _report(result))
    return finished(sparsities, result, source.dtype, factor_map.rows)


def _underflows(factors: Factors, source: Source, factor_map: FactorMap, recipe: Recipe) -> int:
    """Count the zeros of narrow factors that double precision, if it succeeds, does not have."""
    lost = [triangle.data == 0 for triangle in factors.triangles]
    if any(zeros.any() for zeros in lost):
        with suppress(FactorError):
            wide = recipe._replace(precision=None, parameter=factors.report.shift or 0.0)
            triangles = _attempt(source, factor_map, wide, scale=False).triangles
            lost = [zeros & (own.data != 0) for zeros, own in zip(lost, triangles, strict=True)]
    return sum(int(np.count_nonzero(zeros)) for zeros in lost)


def factorise(
    source: Source, factor_map: FactorMap, recipe: Recipe, scale: bool, checks: Checks = NO_CHECKS
) -> Factors:
    """Return the factors where A lies, each in its sparsity's order; or raise a breakdown."""
    announce(len(source.indices), "computing %s", recipe.title)
    factors = _attempt(source, factor_map, recipe, scale, checks)
    if recipe.precision is None:
        return factors
    underflows = _underflows(factors, source, factor_map, recipe)
    return factors._replace(report=factors.report._replace(underflows=underflows))
