"""Rounding a triangle to ``storage``, with its rows scaled by powers of two where that helps."""

from dataclasses import dataclass

import numpy as np

from .._backends.base import Backend, Scaling
from .._backends.cpu.backend import convert
from .._data.formats import FLOAT16, FLOAT64, DType, complex_if, holds, limits, own_format
from .._data.options import Options
from .._data.triangle import Triangle, entry_at
from ..kernels.cpu.jit import Array

# float16 has so little range that each row is pushed to the top of it. The other formats put the
# row's largest entry near 1, which leaves float32 arithmetic room on both sides.
_ROW_EXPONENT = {"float16": 14, "bfloat16": 0, "float32": 0, "float64": 0}
_COMFORTABLE = {
    "float16": (2.0**-14, 65504.0),
    "bfloat16": (2.0**-50, 2.0**50),
    "float32": (2.0**-50, 2.0**50),
    "float64": (2.0**-800, 2.0**800),
}
_WEIGHTLESS = -8192  # Keeps a row below every peak.


@dataclass(frozen=True)
class Rounded:
    """triangle = round(2^rows A 2^columns), so that x = 2^columns triangle^-1 2^rows b."""

    triangle: Triangle
    rows: Array | None = None  # int16; None stands for zeros.
    columns: Array | None = None
    underflows: int = 0  # Entries that rounded to zero.
    subnormals: int = 0  # Entries that rounding left with fewer digits than the format has.

    def weights(self) -> Array:
        """For each row, what turns the exponent of b[i] into that of b[i] / a[i, i]."""
        diagonal = self.triangle.data[self.triangle.diagonal_offsets]
        sizes = _sizes(diagonal)
        weights = -_exponents(sizes)
        weights[sizes == 0] = _WEIGHTLESS  # An Inf or a NaN must not set the other rows' scale.
        return weights if self.rows is None else weights + self.rows

    def scaling(self, options: Options, backend: Backend) -> Scaling:
        may_normalise = options.scale and options.precision not in (None, FLOAT64)
        arrays = self.rows, self.columns, self.weights() if may_normalise else None
        return Scaling(*(None if array is None else backend.persistent(array) for array in arrays))


def _sizes(values: Array) -> Array:
    """The magnitude of each value's larger part; zero for Inf and NaN, which no scaling changes."""
    if values.dtype.kind == "c":
        return np.maximum(_sizes(values.real), _sizes(values.imag))
    sizes = np.abs(values if values.itemsize > 2 else values.astype(np.float32))
    sizes[~np.isfinite(sizes)] = 0
    return sizes


def _exponents(sizes: Array) -> Array:
    return (np.frexp(sizes)[1] - 1).astype(np.int16)


def _subnormals(values: Array) -> int:
    sizes, normal = _sizes(values), float(limits(values.dtype).smallest_normal)
    return int(np.count_nonzero((sizes > 0) & (sizes < normal)))


def _row_shifts(triangle: Triangle, storage: DType, options: Options) -> Array | None:
    narrowed = not holds(storage, own_format(triangle.dtype))
    # Even exact values need room in the arithmetic, once b is scaled to match them.
    cramped = storage != FLOAT16 and options.precision not in (None, FLOAT64)
    if not (options.scale and (narrowed or cramped)):
        return None
    sizes = _sizes(triangle.data)
    low, high = _COMFORTABLE[storage.name]
    if not ((sizes > high) | ((sizes < low) & (sizes > 0))).any():
        return None
    largest = np.maximum.reduceat(sizes, triangle.indptr[:-1])
    return _ROW_EXPONENT[storage.name] - _exponents(largest)


def _remedy(storage: DType, options: Options) -> str:
    wider = "precision='float64'" if storage == FLOAT64 else "a wider storage, up to 'float64'"
    if options.scale:
        return f"the row's entries span more than that format does, so pass {wider}"
    return f"pass scale=True, or, where one row spans more than that format does, {wider}"


def _rounded(
    triangle: Triangle, options: Options, rows: Array | None, columns: Array | None
) -> Rounded:
    storage = options.storage_for(triangle.dtype)
    dtype = complex_if(triangle.dtype.kind == "c", storage)
    shifts = None if columns is None else columns[triangle.indices]
    if rows is not None:
        shifts = np.repeat(rows, np.diff(triangle.indptr))
    data = convert(triangle.data, dtype, shifts=shifts)
    if shifts is None and holds(storage, own_format(triangle.dtype)):
        return Rounded(triangle.with_data(data))

    wide = convert(data, triangle.data.dtype)
    if (overflows := np.isinf(wide) & np.isfinite(triangle.data)).any():
        offset = int(overflows.argmax())
        raise OverflowError(
            f"entry {entry_at(triangle, offset)} is {triangle.data[offset]}, beyond {storage}'s "
            f"largest number, {float(limits(storage).max):g}; {_remedy(storage, options)}"
        )
    if (lost := wide[triangle.diagonal_offsets] == 0).any():
        row = int(lost.argmax())
        raise OverflowError(
            f"the diagonal of row {row}, {triangle.data[triangle.diagonal_offsets[row]]}, rounds "
            f"to zero in {storage}; {_remedy(storage, options)}"
        )
    underflows = np.count_nonzero(triangle.data) - np.count_nonzero(wide)
    return Rounded(triangle.with_data(data), rows, columns, int(underflows), _subnormals(data))


def round_triangle(triangle: Triangle, options: Options) -> Rounded:
    rows = _row_shifts(triangle, options.storage_for(triangle.dtype), options)
    return _rounded(triangle, options, rows, None)


def round_transpose(triangle: Triangle, options: Options) -> Rounded:
    """The transpose of a triangle that ``round_triangle`` accepts; this cannot fail.

    The triangle's row shifts, taken as column shifts, give exactly its transpose, which a symmetric
    preconditioner needs. But they spread x as widely as the rows, which a narrow x may not hold.
    The transpose then gets row shifts of its own if they round to the same matrix; or, for an x
    in float16, whose own rounding matters more, if they leave the diagonal all its digits.
    """
    transpose = triangle.transposed()
    columns = _row_shifts(triangle, options.storage_for(triangle.dtype), options)
    exact = _rounded(transpose, options, None, columns)
    if columns is None or options.precision in (None, FLOAT64):
        return exact
    try:
        own = round_triangle(transpose, options)
    except OverflowError:
        return exact
    if options.precision == FLOAT16:
        return exact if _subnormals(own.triangle.data[transpose.diagonal_offsets]) else own
    return exact if any(r.underflows or r.subnormals for r in (own, exact)) else own
