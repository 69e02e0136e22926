"""SSOR's factors, which need no elimination: they are A's triangles, scaled."""

import math

import numpy as np

from .._data.arrays import array_module, on_device
from .._data.maps import EntryMap, located
from .._data.sparsity import Sparsity, rows_of
from .._solve.reading import Source
from .._types import Array
from .factor_map import FactorMap
from .factors import Factors, for_dtype
from .faults import Cause, FactorError
from .validation import asymmetry, check_finite


def _is_hermitian(source: Source, values: Array, factor_map: FactorMap) -> bool:
    """Whether A equals its adjoint exactly. ``values`` are its own, in double precision."""
    if not on_device(values):
        return asymmetry(source.to_scipy(), np.zeros(factor_map.lower.n))[0] < 0
    mirrors = EntryMap(located(source, (source.indices, rows_of(source)))[0])
    return bool((values == factor_map.backend.gather(values, mirrors, values.dtype).conj()).all())


@np.errstate(all="ignore")  # ``for_dtype`` reports what left the range.
def relaxation(source: Source, factor_map: FactorMap) -> Factors[Array]:
    """(D + omega L) D^-1 (D + omega U) / (omega (2 - omega)), with |D|^-1/2 given to each side.

    For a positive definite A the factors are then each other's adjoint. Only one is kept, so that
    rounding to ``storage`` cannot part them. The values are in their sparsities' order.
    """
    values, omega = source.in_double(), float(factor_map.recipe.parameter)
    backend, frame, xp = factor_map.backend, factor_map.frame, array_module(values)
    if backend.has_nonfinite(values):
        check_finite(source.to_scipy(), None)

    def scaled(sparsity: Sparsity, data: Array, scales: Array) -> Array:
        data *= scales
        data[sparsity.diagonal_offsets] /= omega
        return data

    below, above = map(EntryMap, factor_map.sources)
    lower, upper = backend.gather(values, below, values.dtype), None
    diagonal = lower[factor_map.lower.diagonal_offsets]
    if (zeros := diagonal == 0).any():
        row = frame.row_of_a(int(zeros.argmax()))
        fault = f"SSOR divides by the diagonal, and that of row {row} is zero or missing"
        raise FactorError(fault, Cause.DIAGONAL)
    left = math.sqrt(omega / (2 - omega)) / xp.sqrt(xp.abs(diagonal))
    lower = scaled(factor_map.lower, lower, left[factor_map.lower.indices])
    if not ((diagonal.real > 0).all() and _is_hermitian(source, values, factor_map)):
        right = (left * xp.sign(diagonal).conj())[rows_of(factor_map.upper)]
        upper = scaled(factor_map.upper, backend.gather(values, above, values.dtype), right)
    return for_dtype(source.dtype, Factors(lower, upper), factor_map)
