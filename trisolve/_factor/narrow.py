"""``factor_precision``: a factorisation in which every operation is rounded to a narrow format.

It runs on the host. A is brought into the format's range by powers of two, and its factors back.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from .._backends.cpu.convert import convert
from .._backends.cpu.ops import exponents_of, sizes_of
from .._data.sparsity import rows_of
from .._solve.reading import Source
from .._types import DType, HostArray
from .factor_map import FactorMap
from .factors import Factors, for_dtype
from .faults import FactorError, out_of_range
from .recipe import Recipe
from .validation import refuse_incurable

Eliminate = Callable[..., Any]  # That of ``numeric.py``, which takes the next as a keyword.
# A's values in the format's range; the format; and what a vector of ones becomes by that scaling.
Narrow = tuple[HostArray, DType, HostArray | None]

_NONE = -(2**13)  # The exponent of a zero: below all others, whatever their shifts.


def _exponents(values: HostArray) -> HostArray:
    sizes = sizes_of(values)
    return np.where(sizes > 0, exponents_of(sizes), _NONE).astype(np.int16)


def _to_one(exponents: HostArray, groups: HostArray, n: int) -> HostArray:
    """The shift that brings each group's largest entry into [1, 2)."""
    np.maximum.at(largest := np.full(n, _NONE, np.int16), groups, exponents)
    return np.where(largest > _NONE // 2, -largest, 0)


def _shifts(source: Source, hermitian: bool) -> tuple[HostArray, HostArray]:
    """The exponents that scale A's rows and columns. A Hermitian A gets a diagonal in [1, 4).

    Any other gets its rows' and then its columns' largest entries near 1. That can lose a pivot to
    a neighbour in other units, so it is tried from three starts: for units that belong to the rows,
    to both sides, and to the columns. The one that leaves the largest diagonal counts.
    """
    diagonal = _exponents(source.to_scipy().diagonal())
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


def _refuse_lost_diagonal(source: Source, values: HostArray, recipe: Recipe) -> None:
    """Raise if Cholesky's diagonal rounds to zero, which would look like a lack of shift."""
    assert recipe.precision is not None
    refuse_incurable(source, recipe)
    diagonal = source._replace(data=values).to_scipy().diagonal().real * (1 + recipe.shifts[0])
    if (lost := sizes_of(convert(diagonal, recipe.precision)) == 0).any():
        raise out_of_range(int(lost.argmax()), recipe.precision)


def _unshifted(
    factors: Factors[HostArray], factor_map: FactorMap, left: HostArray, right: HostArray
) -> Factors[HostArray]:
    """A's own factors, from those of 2^left A 2^right. The exponents are in the factors' order."""
    lower, upper = factor_map.triangles
    if factors.upper is None:
        return factors._replace(lower=_shifted(factors.lower, -left[rows_of(lower)]))
    return factors._replace(
        lower=_shifted(factors.lower, left[lower.indices] - left[rows_of(lower)]),
        upper=_shifted(factors.upper, -left[rows_of(upper)] - right[upper.indices]),
    )


def _underflows(
    eliminate: Eliminate, source: Source, factor_map: FactorMap, factors: Factors[HostArray]
) -> int:
    """Count the zeros of narrow factors that double precision, if it succeeds, does not have."""
    lost = [data == 0 for data in factors.parts]
    if any(zeros.any() for zeros in lost):
        same_shift = factor_map.recipe._replace(parameter=factors.report.shift or 0.0)
        with suppress(FactorError):
            wide = eliminate(source, factor_map._replace(recipe=same_shift))
            lost = [zeros & (data != 0) for zeros, data in zip(lost, wide.parts, strict=True)]
    return sum(int(np.count_nonzero(zeros)) for zeros in lost)


@np.errstate(all="ignore")  # ``for_dtype`` reports what left the range.
def in_narrow_format(
    eliminate: Eliminate, source: Source, factor_map: FactorMap, scale: bool
) -> Factors[HostArray]:
    """The factors in their sparsities' order. A frame that scales A has put it in range already."""
    recipe, frame, values, ones = factor_map.recipe, factor_map.frame, source.in_double(), None
    if is_shifted := scale and not frame.scales:
        left, right = _shifts(source, recipe.is_hermitian)
        values = _shifted(values, left[rows_of(source)] + right[source.indices])
        if frame.orders:
            left, right = left[frame.orders[0].order], right[frame.orders[1].order]
        ones = np.ldexp(1.0, -right)
    if recipe.is_hermitian:
        _refuse_lost_diagonal(source, values, recipe)
    factors = eliminate(source, factor_map, narrow=(values, recipe.precision, ones))
    factors = _unshifted(factors, factor_map, left, right) if is_shifted else factors
    factors = for_dtype(source.dtype, factors, factor_map)
    underflows = _underflows(eliminate, source, factor_map, factors)
    return factors._replace(report=factors.report._replace(underflows=underflows))
