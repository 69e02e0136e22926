"""The numeric step of each method. It works where A lies, in double precision."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._backends.base import Answer
from .._backends.choose import ops_for
from .._backends.cpu.convert import convert
from .._backends.cpu.ops import sizes_of
from .._backends.cuda import incomplete as on_gpu
from .._data.arrays import array_module, like, on_device
from .._data.formats import FLOAT64, limits, own_format, promote
from .._data.indexing import taken
from .._data.maps import EntryMap, located
from .._data.progress import announce
from .._data.sparsity import Sparsity, entry_at, rows_of
from .._data.triangle import arrays_of, cut_triangle
from .._solve.reading import Source
from .._types import Array, DType, HostArray
from ..kernels.cpu import triangles
from .equilibration import norms
from .factor_map import ignored, nonzero_among
from .faults import Cause, FactorError, bad_pivot, out_of_range
from .recipe import Recipe
from .task import Result, Task, run_kernel

# shift="auto" tries these in turn. Past the last, the factor would be little more than a diagonal.
AUTO_SHIFTS = (0.0, *(0.001 * 2**doublings for doublings in range(21)))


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


def shifts_of(recipe: Recipe) -> tuple[float, ...]:
    return AUTO_SHIFTS if isinstance(recipe.parameter, str) else (recipe.parameter,)


def hermitian_from(matrix: sp.csr_array, reads_lower: bool | None) -> sp.csr_array:
    """The whole matrix that one triangle stands for, with its stored zeros."""
    if reads_lower is None:
        return matrix
    half = (sp.tril if reads_lower else sp.triu)(matrix, format="coo")
    (rows, columns), off = half.coords, half.row != half.col
    positions = np.r_[rows, columns[off]], np.r_[columns, rows[off]]
    return sp.csr_array((np.r_[half.data, half.data[off].conj()], positions), matrix.shape)


def _asymmetry(matrix: sp.csr_array, allowance: HostArray) -> tuple[int, int]:
    return triangles.find_asymmetry(arrays_of(matrix), allowance, matrix.indptr.copy())


@cache
def _tolerance(dtype: DType) -> float:
    """How far a Hermitian A's triangles may differ: assembly leaves rounding errors."""
    return float(limits(own_format(dtype)).eps) ** (2 / 3)


def _check_hermitian(matrix: sp.csr_array, diagonal: HostArray, tolerance: float) -> None:
    i, j = _asymmetry(matrix, np.sqrt(tolerance * np.abs(diagonal), dtype=float))
    if i < 0:
        return
    fault = (
        f"A is not Hermitian in row {i}: entry {i, j} is {matrix[i, j]} and the conjugate of "
        f"entry {j, i} is {np.conj(matrix[j, i])}"
    )
    one_triangle = i != j and cut_triangle(matrix, i > j, matrix.dtype)[1] < 0
    half = Cause.ONLY_LOWER if i > j else Cause.ONLY_UPPER
    raise FactorError(fault, half if one_triangle else Cause.NOT_HERMITIAN)


def refuse_incurable(source: Source, recipe: Recipe) -> HostArray:
    """Raise for the faults of A that no shift cures. Returns its diagonal."""
    matrix, side = source.to_scipy(), recipe.reads_lower
    check_finite(matrix, side)
    diagonal = matrix.diagonal()
    compared = matrix if side is None else sp.diags_array(diagonal, format="csr")
    _check_hermitian(compared, diagonal, _tolerance(source.dtype))
    if (wrong := diagonal.real <= 0).any():
        raise FactorError(
            f"A is not positive definite: the diagonal of row {wrong.argmax()} is "
            f"{diagonal.real[wrong.argmax()]}, and no shift cures that",
            Cause.NEGATIVE if (diagonal.real < 0).all() else Cause.DIAGONAL,
        )
    return diagonal.real.astype(np.float64)


def _refuse_lost_diagonal(task: Task) -> None:
    if (precision := task.recipe.precision) is not None:
        scaled = task.source._replace(data=task.values).to_scipy().diagonal().real
        if (wrong := sizes_of(convert(scaled, precision)) == 0).any():
            raise out_of_range(int(wrong.argmax()), precision)


def _in_range(verdict: on_gpu.Verdict, task: Task, result: Result) -> Result:
    if verdict.out_of_range >= 0:
        raise out_of_range(task.factor_map.row(verdict.out_of_range), result.lower.dtype)
    return result


def _doubt_unseen(task: Task, tolerance: float | None = None) -> Answer:
    """Whether an entry that no kernel reads is not finite, or is too far from its mirror."""
    source, offsets, ops = task.source, task.factor_map.dropped, ops_for(task.values)
    if not offsets.size:
        return nonzero_among(source, task.factor_map.unmatched)
    dtype = promote(source.data.dtype, FLOAT64)
    own = ops.gather(source.data, EntryMap(offsets), dtype)
    if tolerance is None or not on_device(own):  # On the host, to doubt costs less than to compare.
        return tolerance is not None or ops.has_nonfinite(own)
    rows, columns = rows_of(source)[offsets], source.indices[offsets]
    mirror, first, second = (
        ops.gather(source.data, EntryMap(located(source, *at)), dtype)
        for at in ((columns, rows), (rows, rows), (columns, columns))
    )
    allowed = tolerance * abs(first) ** 0.5 * abs(second) ** 0.5
    return not (abs(own - mirror.conj()) <= allowed).all()


def _ic(task: Task) -> Result:
    """Incomplete Cholesky: L L^H = A + shift diag(A) on the pattern. It also writes L^T, as U."""
    recipe, factor_map = task.recipe, task.factor_map
    # The kernel only raises a doubt, and early enough that its own rounding does not matter.
    both, tolerance = reading = recipe.reads_lower is None, _tolerance(task.source.dtype) / 2
    out, unseen = task.results(), _doubt_unseen(task, tolerance if both else None)
    for attempt, shift in enumerate(shifts_of(recipe)):
        if attempt:
            announce(len(task.source.indices), "factorising again with shift %g", shift)
        verdict = run_kernel(task, out, shift, reading, [unseen])
        if attempt == 0 and (verdict.doubt or unseen):
            refuse_incurable(task.source, recipe)
            _refuse_lost_diagonal(task)
        if (row := verdict.breakdown) < 0:
            return _in_range(verdict, task, Result(*out, shift=shift))
    raise bad_pivot(recipe, factor_map.row(row), shift)


def _floors(task: Task) -> tuple[Array, Array] | None:
    """``Recipe.floor`` for each row of the factors, in proportion to that row's largest entry."""
    if not task.recipe.drop:
        return None
    ones, rows = array_module(task.values).ones(task.factor_map.lower.n), task.factor_map.rows
    sizes = norms(task.source, ones, ones)[0]
    sizes = sizes if rows is None else taken(sizes, like(sizes, rows))
    return task.recipe.floor[0] * sizes, task.recipe.floor[1] * sizes


def _ilu(task: Task) -> Result:
    """Incomplete LU: L U = A on the pattern, with a unit L."""
    out, unseen, floors = task.results(), _doubt_unseen(task), _floors(task)
    verdict = run_kernel(task, out, answers=[unseen], floors=floors)
    if unseen:
        check_finite(task.source.to_scipy(), None)
    if (row := verdict.breakdown) < 0:
        replaced = int((floors[1] < 0).sum()) if floors else 0
        return _in_range(verdict, task, Result(*out, replaced=replaced))
    row, precision = task.factor_map.row(row), task.recipe.precision
    if not verdict.is_finite:
        raise out_of_range(row, FLOAT64 if precision is None else precision)
    raise bad_pivot(task.recipe, row, None)


def _is_hermitian(task: Task) -> bool:
    """Whether A equals its adjoint exactly."""
    source, values = task.source, task.values
    if not on_device(values):
        return _asymmetry(source.to_scipy(), np.zeros(task.factor_map.lower.n))[0] < 0
    mirrors = EntryMap(located(source, source.indices, rows_of(source)))
    return bool((values == ops_for(values).gather(values, mirrors, values.dtype).conj()).all())


def _ssor(task: Task) -> Result:
    """(D + omega L) D^-1 (D + omega U) / (omega (2 - omega)), with |D|^-1/2 given to each side.

    For a positive definite A the factors are then each other's adjoint. Only one is kept, so that
    rounding to ``storage`` cannot part them. The values are in their sparsities' order.
    """
    factor_map, omega = task.factor_map, float(task.recipe.parameter)
    ops, xp = ops_for(task.values), array_module(task.values)
    task.checks.run()
    if ops.has_nonfinite(task.values):
        check_finite(task.source.to_scipy(), None)
    lower, upper = (
        ops.gather(task.values, EntryMap(sources), task.values.dtype)
        for sources in factor_map.sources
    )
    diagonal = lower[factor_map.lower.diagonal_offsets]
    if (zeros := diagonal == 0).any():
        row = factor_map.row(int(zeros.argmax()))
        raise FactorError(
            f"SSOR divides by the diagonal, and that of row {row} is zero or missing",
            Cause.DIAGONAL,
        )

    def scale(values: Array, sparsity: Sparsity, scales: Array) -> None:
        values *= scales
        values[sparsity.diagonal_offsets] /= omega

    left = math.sqrt(omega / (2 - omega)) / xp.sqrt(xp.abs(diagonal))
    scale(lower, factor_map.lower, left[factor_map.lower.indices])
    if (diagonal.real > 0).all() and _is_hermitian(task):
        return Result(lower, None)
    scale(upper, factor_map.upper, (left * xp.sign(diagonal).conj())[rows_of(factor_map.upper)])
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
