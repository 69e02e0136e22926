"""Scaling and rounding on the host: the counterpart of ``convert.cu``."""

import numpy as np
from llvmlite import ir
from numba import types

from ..._types import Array
from .emit import convert, escape, round_to_odd
from .intrinsics import Builder, Value, keep_loops_scalar, operation, word
from .jit import helper, kernel

NO_PEAK = -4096  # Below every exponent of a quotient of two float64 numbers.
WEIGHTLESS = -8192  # Keeps a row below every peak: an Inf or a NaN must not set the others' scale.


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


@helper
def _finite(value: float) -> float:
    return abs(value) if abs(value) < np.inf else 0.0


@helper
def _size(parts: Array, is_pair: bool | None, at: int) -> float:
    """The magnitude of a number's larger finite part."""
    if is_pair is None:
        return _finite(_read(parts, at))
    return max(_finite(_read(parts, 2 * at)), _finite(_read(parts, 2 * at + 1)))


@kernel
def rescale(
    source: Array,
    k: int,
    factors: Array | None,
    rows: Array | None,
    columns: Array,
    sign: int,
    to_odd: int,
    result: Array,
) -> None:
    """result[i, j] = round(source[i, j] factors[i] 2^(rows[i] + sign columns[j])), perhaps to odd.

    Both are flattened, with k real columns. If ``columns`` has fewer items, each serves two.
    """
    if k == 1:  # A loop of its own, so that it is vectorised along the rows.
        common = sign * word(columns, 0)
        for i in range(source.size):
            shift = common if rows is None else common + word(rows, i)
            value = _read(source, i) if factors is None else _read(source, i) * _read(factors, i)
            _write(result, i, _shifted(value, shift), to_odd != 0)
        return
    halved = k > columns.size
    for i in range(source.size // k):
        common = 0 if rows is None else word(rows, i)
        for j in range(k):
            value, shift = _read(source, i * k + j), common + sign * word(columns, j >> halved)
            value = value if factors is None else value * _read(factors, i)
            _write(result, i * k + j, _shifted(value, shift), to_odd != 0)


@kernel
def find_shifts(source: Array, k: int, weights: Array, top: int, columns: Array) -> None:
    """For ``rescale``: top less each column's largest exponent of source[i, j] plus weights[i].

    Only finite nonzeros count.
    """
    if k == 1:
        peak = NO_PEAK
        for i in range(source.size):
            peak = max(peak, _exponent(_read(source, i)) + word(weights, i))
        columns[0] = top - peak
        return
    for j in range(columns.size):
        columns[j] = top - NO_PEAK
    for i in range(source.size // k):
        for j in range(k):
            own = np.uint64(j >> (k > columns.size))
            peak = _exponent(_read(source, i * k + j)) + word(weights, i)
            columns[own] = min(columns[own], top - peak)


@kernel
def exceeds(parts: Array, is_pair: bool | None, low: float, high: float) -> bool:
    """``ArrayOps.exceeds``, for real numbers or for pairs of them."""
    found = False
    for at in range(parts.size if is_pair is None else parts.size >> 1):
        size = _size(parts, is_pair, at)
        found |= (size > high) | (size < low) & (size > 0)
    return found


@kernel
def weigh(parts: Array, is_pair: bool | None, weights: Array) -> None:
    """``ArrayOps.weights``."""
    for at in range(weights.size):
        size = _size(parts, is_pair, at)
        weights[at] = -_exponent(size) if size > 0 else WEIGHTLESS


@kernel
def shift_rows(indptr: Array, top: int, weights: Array, shifts: Array) -> None:
    """The exponent that takes each row's largest entry to 2^top. It replaces their ``weights``.

    A row with no finite nonzero counts as one half, as in ``frexp``.
    """
    keep_loops_scalar()
    for row in range(shifts.size):
        least = -WEIGHTLESS
        for at in range(word(indptr, row), word(indptr, row + 1)):
            least = min(least, word(weights, at) if word(weights, at) != WEIGHTLESS else least)
        shifts[row] = shift = top + (1 if least == -WEIGHTLESS else least)
        for at in range(word(indptr, row), word(indptr, row + 1)):
            weights[np.uint64(at)] = shift
