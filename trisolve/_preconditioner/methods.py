"""The numeric step of each method. It works on the host, on values in double precision."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._backends.cpu.convert import convert
from .._backends.cpu.ops import HOST, sizes_of
from .._data.formats import component, limits, own_format
from .._data.maps import EntryMap
from .._data.sparsity import Sparsity, entry_at, rows_of
from .._data.triangle import arrays_of, cut_triangle
from .._types import DType, HostArray
from ..kernels.cpu import incomplete, triangles
from ..kernels.cpu.digits import Digits
from .recipe import Recipe
from .structure import FactorMap, ignored

# shift="auto" tries these in turn. Past the last, the factor would be little more than a diagonal.
AUTO_SHIFTS = (0.0, *(0.001 * 2**doublings for doublings in range(21)))


class BreakdownError(Exception):
    """What a method met, and perhaps an "If ..." that keeps to the method. Users never see it."""

    def __init__(self, fault: str, hint: str | None = None) -> None:
        self.fault, self.hint = fault, hint


class Packing(NamedTuple):
    """Where each of a factor's values goes in an array, and which items of that are zeros."""

    slots: HostArray
    padding: HostArray

    @classmethod
    def of(cls, slots: HostArray, size: int) -> "Packing":
        is_padding = np.ones(size, bool)
        is_padding[slots] = False
        return cls(slots, np.flatnonzero(is_padding))

    def new(self, dtype: DType) -> HostArray:
        array = np.empty(len(self.slots) + len(self.padding), dtype)
        array[self.padding] = 0
        return array


class Source(NamedTuple):
    """A as canonical CSR, and the dtype that it was given in."""

    data: HostArray
    indices: HostArray
    indptr: HostArray
    dtype: DType

    def to_scipy(self) -> sp.csr_array:
        return sp.csr_array(self[:3], shape=(len(self.indptr) - 1,) * 2)


class Task(NamedTuple):
    """One numeric step. ``values`` are A's in double precision, and perhaps scaled."""

    source: Source
    values: HostArray
    factor_map: FactorMap
    packings: Sequence[Packing]  # Of L and of U.
    recipe: Recipe
    ones: HostArray | None = None  # What a vector of ones becomes where the columns are scaled.


class Result(NamedTuple):
    lower: HostArray
    upper: HostArray | None  # None where U is the adjoint of L, and the method does not form it.
    shift: float | None = None


@cache
def _digits(precision: DType | None) -> Digits | None:
    if precision is None:
        return None
    found = limits(precision)
    return float(found.eps), float(found.smallest_normal), float(found.max)


class _Arguments(NamedTuple):
    """What both kernels of ``incomplete`` take first, in order."""

    values: HostArray
    lower: incomplete.Part
    upper: incomplete.Part
    out: tuple[HostArray, HostArray]
    work: incomplete.Work
    modification: incomplete.Modification | None
    digits: Digits | None

    @classmethod
    def of(cls, task: Task) -> "_Arguments":
        found, recipe, dtype = task.factor_map, task.recipe, task.values.dtype
        (below, above), (left, right), n = found.sources, task.packings, found.lower.n
        modification, recent = None, np.empty(min(found.window + n, found.upper.nnz), dtype)
        if recipe.modified:
            ones = np.ones(n) if task.ones is None else task.ones
            modification = recipe.modified, ones, np.empty(n, dtype), np.full(n, -1, np.int32)
        return cls(
            task.values,
            (found.lower.indptr, found.lower.indices, below, left.slots),
            (found.upper.indptr, found.upper.indices, above, right.slots),
            (left.new(dtype), right.new(dtype)),
            (np.zeros(n, dtype), recent, found.window - 1),
            modification,
            _digits(recipe.precision),
        )


def check_finite(matrix: sp.csr_array, reads_lower: bool | None) -> None:
    wrong = ~np.isfinite(matrix.data)
    if reads_lower is not None:
        wrong &= ~ignored(matrix, reads_lower)
    if wrong.any():
        offset = int(wrong.argmax())
        raise ValueError(
            f"entry {entry_at(matrix, offset)} of A is {matrix.data[offset]}; "
            "replace it, since a factorisation needs finite entries"
        )


def out_of_range(row: int, dtype: DType) -> BreakdownError:
    return BreakdownError(
        f"row {row} of a factor leaves the range of {dtype}",
        "If A's entries lie near the ends of that range, scale them toward 1",
    )


def _asymmetry(matrix: sp.csr_array, allowance: HostArray) -> tuple[int, int]:
    return triangles.find_asymmetry(arrays_of(matrix), allowance, matrix.indptr.copy())


@cache
def _tolerance(dtype: DType) -> float:
    """How far a Hermitian A's triangles may differ: assembly leaves rounding errors."""
    return float(limits(own_format(dtype)).eps) ** (2 / 3)


def _check_hermitian(matrix: sp.csr_array, tolerance: float) -> None:
    i, j = _asymmetry(matrix, np.sqrt(tolerance * np.abs(matrix.diagonal()), dtype=float))
    if i < 0:
        return
    fault = (
        f"A is not Hermitian in row {i}: entry {i, j} is {matrix[i, j]} and the conjugate of "
        f"entry {j, i} is {np.conj(matrix[j, i])}"
    )
    one_triangle = i != j and cut_triangle(matrix, i > j, matrix.dtype)[1] < 0
    hint = f"If the triangle that is stored stands for a Hermitian matrix, pass lower={i > j}"
    raise BreakdownError(fault, hint if one_triangle else None)


def _refuse_incurable(task: Task) -> None:
    """Raise for the faults of A that no shift cures."""
    matrix, side = task.source.to_scipy(), task.recipe.reads_lower
    check_finite(matrix, side)
    diagonal = matrix.diagonal()
    compared = matrix if side is None else sp.diags_array(diagonal, format="csr")
    _check_hermitian(compared, _tolerance(task.source.dtype))
    if (wrong := diagonal.real <= 0).any():
        raise BreakdownError(
            f"A is not positive definite: the diagonal of row {wrong.argmax()} is "
            f"{diagonal.real[wrong.argmax()]}, and no shift cures that",
            "If it is negative definite, pass -A" if (diagonal.real < 0).all() else None,
        )
    if (precision := task.recipe.precision) is not None:
        scaled = task.source._replace(data=task.values).to_scipy().diagonal().real
        if (wrong := sizes_of(convert(scaled, precision)) == 0).any():
            raise out_of_range(int(wrong.argmax()), precision)


def _ic(task: Task) -> Result:
    """Incomplete Cholesky: L L^H = A + shift diag(A) on the pattern. It also writes L^T, as U."""
    recipe, factor_map, shift = task.recipe, task.factor_map, task.recipe.parameter
    # The kernel only raises a doubt, and early enough that its own rounding does not matter.
    reading = recipe.reads_lower is None, _tolerance(task.source.dtype) / 2
    cursors = np.empty(factor_map.lower.n, np.int32)
    for attempt, alpha in enumerate(AUTO_SHIFTS if isinstance(shift, str) else (shift,)):
        arguments = _Arguments.of(task)
        row, doubt = incomplete.cholesky(*arguments, cursors, alpha, reading)
        if attempt == 0 and (row >= 0 or doubt or factor_map.unmatched):
            _refuse_incurable(task)
        if row < 0:
            return Result(*arguments.out, shift=alpha)
    hint = "If A is positive definite, pass a larger shift or shift='auto'"
    raise BreakdownError(
        f"IC({recipe.fill}) breaks down in row {factor_map.row(row)} with shift {alpha:g}: "
        "the pivot is not positive",
        None if isinstance(shift, str) else hint,
    )


def _ilu(task: Task) -> Result:
    """Incomplete LU: L U = A on the pattern, with a unit L."""
    row, finite = incomplete.lu(*(arguments := _Arguments.of(task)))
    if row < 0:
        return Result(*arguments.out)
    row, precision = task.factor_map.row(row), task.recipe.precision
    if not finite:
        raise out_of_range(row, component(task.values.dtype) if precision is None else precision)
    raise BreakdownError(f"ILU({task.recipe.fill}) meets a zero pivot in row {row}")


def _ssor(task: Task) -> Result:
    """(D + omega L) D^-1 (D + omega U) / (omega (2 - omega)), with |D|^-1/2 given to each side.

    For a positive definite A the factors are then each other's adjoint. Only one is kept, so that
    rounding to ``storage`` cannot part them. The values are in their sparsities' order.
    """
    factor_map, omega = task.factor_map, float(task.recipe.parameter)
    matrix = task.source.to_scipy()
    check_finite(matrix, None)
    lower, upper = (
        HOST.gather(task.values, EntryMap(sources), task.values.dtype)
        for sources in factor_map.sources
    )
    diagonal = lower[factor_map.lower.diagonal_offsets]
    if (zeros := diagonal == 0).any():
        row = factor_map.row(int(zeros.argmax()))
        raise BreakdownError(
            f"SSOR divides by the diagonal, and that of row {row} is zero or missing"
        )

    def scale(values: HostArray, sparsity: Sparsity, scales: HostArray) -> None:
        values *= scales
        values[sparsity.diagonal_offsets] /= omega

    left = np.sqrt(omega / (2 - omega)) / np.sqrt(np.abs(diagonal))
    scale(lower, factor_map.lower, left[factor_map.lower.indices])
    if (diagonal.real > 0).all() and _asymmetry(matrix, np.zeros(len(left)))[0] < 0:
        return Result(lower, None)
    scale(upper, factor_map.upper, (left * np.sign(diagonal).conj())[rows_of(factor_map.upper)])
    return Result(lower, upper)


class Method(NamedTuple):
    run: Callable[[Task], Result]
    hermitian: bool  # Whether it reads one triangle's pattern, and U is always the adjoint of L.
    takes_packings: bool  # Whether it writes through them, and itself checks what it writes.


METHODS = {
    "ic": Method(_ic, hermitian=True, takes_packings=True),
    "ilu": Method(_ilu, hermitian=False, takes_packings=True),
    "ssor": Method(_ssor, hermitian=False, takes_packings=False),
}
