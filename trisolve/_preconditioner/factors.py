"""What every method takes and gives. Methods work on the host, in double precision."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._data.formats import FLOAT64, promote
from .._data.triangle import Triangle, arrays_of
from .._data.validation import working_dtype
from ..kernels.cpu import triangles
from ..kernels.cpu.jit import Array
from .breakdown import BreakdownError


class Recipe(NamedTuple):
    """Where the factors came from."""

    method: str
    parameter: Any = None  # The shift or omega that was asked for.
    permutations: tuple[Array, Array] | None = None  # perm_r and perm_c, as SuperLU means them.
    reads_lower: bool | None = None  # Which triangle stands for a Hermitian A; None for both.


class Factors(NamedTuple):
    lower: Triangle
    upper: Triangle | None  # None stands for the adjoint of the lower one.
    shift: float | None = None


Cut = Callable[[bool], Triangle]  # Cuts the lower or the upper triangle out of A.


def widened(triangle: Triangle, copy: bool = False) -> Triangle:
    return triangle.with_data(
        triangle.data.astype(promote(triangle.data.dtype, FLOAT64), copy=copy)
    )


def finished(factor: Triangle) -> Triangle:
    """The factor in A's own dtype, or in float32 if that is narrower."""
    dtype = working_dtype(factor.dtype)
    data = factor.data.astype(dtype, copy=False)
    broken = ~np.isfinite(data)
    offsets = factor.sparsity.diagonal_offsets
    broken[offsets[data[offsets] == 0]] = True
    if broken.any():
        row = factor.sparsity.entry(int(broken.argmax()))[0]
        raise BreakdownError(
            f"row {row} of a factor leaves the range of {dtype}",
            "If A's entries lie near the ends of that range, scale them toward 1",
        )
    return replace(factor, data=data, dtype=dtype)


def asymmetry(matrix: Any, allowance: Array) -> tuple[int, int]:
    return triangles.find_asymmetry(arrays_of(matrix), allowance, matrix.indptr.copy())
