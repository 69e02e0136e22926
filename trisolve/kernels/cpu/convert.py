"""Scaling and rounding on the host: the counterpart of ``convert.cu``."""

import numpy as np
from llvmlite import ir
from numba import types

from ..._types import Array
from .emit import convert, escape, round_to_odd
from .intrinsics import Builder, Value, operation, word
from .jit import helper, kernel

NO_PEAK = -4096  # Below every exponent of a quotient of two float64 numbers.


@operation(lambda array, at: types.float64)
def _read(builder: Builder, array: Value, at: Value) -> ir.Value:
    found = builder.load(builder.gep(array.ir, [at.ir]))
    return convert(builder, found, array.kind.dtype, types.float64)


@operation(lambda array, at, value, to_odd: types.none)
def _write(builder: Builder, array: Value, at: Value, value: Value, to_odd: Value) -> None:
    dtype = array.kind.dtype
    narrow = convert(builder, value.ir, types.float64, dtype)
    if dtype == types.float32:
        narrow = builder.select(to_odd.ir, round_to_odd(builder, value.ir), narrow)
    builder.store(escape(builder, narrow, dtype), builder.gep(array.ir, [at.ir]))


@helper
def _shifted(value: float, shift: int) -> float:
    """value 2^shift, in two steps because 2^shift itself may be out of range."""
    shift = -2044 if shift < -2044 else 2044 if shift > 2044 else shift
    half = shift >> 1
    value *= np.int64((half + 1023) << 52).view(np.float64)
    return value * np.int64((shift - half + 1023) << 52).view(np.float64)


@helper
def _exponent(value: float) -> int:
    """floor(log2 |value|); far below NO_PEAK for zero, Inf and NaN."""
    lift = 64 if abs(value) < 1.0 else 0  # Normalises a subnormal.
    field = int(np.float64(value * 2.0**64 if lift else value).view(np.int64) >> 52) & 2047
    return field - 1023 - lift if 0 < field < 2047 else 2 * NO_PEAK


@kernel
def rescale(
    source: Array,
    factors: Array | None,
    rows: Array | None,
    columns: Array,
    to_odd: int,
    result: Array,
) -> None:
    """result[i, j] = round(source[i, j] factors[i] 2^(rows[i] + columns[j])), perhaps to odd."""
    n, k = source.shape
    if k == 1:  # A loop of its own, so that it is vectorised along the rows.
        common = word(columns, 0)
        for i in range(n):
            shift = common if rows is None else common + word(rows, i)
            value = _read(source, i) if factors is None else _read(source, i) * _read(factors, i)
            _write(result, i, _shifted(value, shift), to_odd != 0)
        return
    for i in range(n):
        common = 0 if rows is None else word(rows, i)
        for j in range(k):
            value = _read(source, i * k + j)
            value = value if factors is None else value * _read(factors, i)
            _write(result, i * k + j, _shifted(value, common + word(columns, j)), to_odd != 0)


@kernel
def raise_peaks(source: Array, weights: Array, peaks: Array) -> None:
    """peaks[j] = max(peaks[j], exponent of source[i, j] + weights[i]) over finite nonzeros."""
    n, k = source.shape
    if k == 1:
        peak = word(peaks, 0)
        for i in range(n):
            peak = max(peak, _exponent(_read(source, i)) + word(weights, i))
        peaks[0] = peak
        return
    for i in range(n):
        for j in range(k):
            peaks[j] = max(peaks[j], _exponent(_read(source, i * k + j)) + word(weights, i))
