"""Scaling, rounding and permuting on the host; see ``ArrayOps``."""

from functools import cache

import numpy as np

from ..._data.arrays import packed
from ..._data.formats import PEAK_EXPONENT, carrier, complex_if, component, holds, own_format
from ..._types import DType, HostArray, Out
from ...kernels.cpu import convert as kernels
from ...kernels.cpu.calls import KernelCall
from ...kernels.cpu.elements import width_of
from ...kernels.cpu.gather import take
from ...kernels.cpu.lanes import ROW_COLUMNS

_NO_SHIFT = np.zeros(1, np.int64)


@cache
def _floating(dtype: DType, is_complex: bool) -> tuple[DType, DType | None]:
    """The dtype that holds these numbers; and that of its parts in a kernel, if it is another."""
    whole = complex_if(is_complex, own_format(dtype))
    part = carrier(np.empty(0, component(whole))).dtype
    return whole, None if part == whole else part


def _parts(array: HostArray, is_complex: bool) -> HostArray:
    """The real parts of any array, flattened, as the kernels take them. It may be a copy."""
    whole, part = _floating(array.dtype, is_complex)
    flat = packed(array, whole).ravel()
    return flat if part is None else flat.view(part)


def _numbers(array: HostArray) -> tuple[HostArray, bool | None]:
    """Its ``_parts``, and whether they are pairs."""
    is_complex = array.dtype.kind == "c"
    return _parts(array, is_complex), is_complex or None


def _delivered(array: HostArray, dtype: DType, out: Out) -> HostArray:
    if out is None:
        return packed(array, dtype)
    if out is not array:
        np.copyto(out, array)
    return out


def convert(
    source: HostArray,
    dtype: DType,
    *,
    factors: HostArray | None = None,
    shifts: HostArray | None = None,
    peaks: HostArray | None = None,
    undo: bool = False,
    conjugate: bool = False,
    round_to_odd: bool = False,
    out: Out = None,
) -> HostArray:
    """``ArrayOps.convert``. Where nothing is scaled, it also takes a batch (..., n, k)."""
    unscaled, is_complex = peaks is None and shifts is None and factors is None, dtype.kind == "c"
    if conjugate and source.dtype.kind == "c":
        source = source.conj()
    if unscaled and source.dtype == dtype:
        return _delivered(source, dtype, out)
    if unscaled:
        own, _ = _floating(source.dtype, is_complex)
        if own.itemsize > 2 and holds(component(dtype), component(own)):
            return _delivered(packed(source, own), dtype, out)
    result = out if out is not None and out.flags.carray else np.empty(source.shape, dtype)
    parts, results = _parts(source, is_complex), _parts(result, is_complex)
    k = 1 if unscaled or not len(parts) else len(parts) // len(source)
    if peaks is None:  # One item serves both parts of a complex column.
        peaks = _NO_SHIFT if k <= 2 else np.zeros(k, np.int64)
    kernels.rescale(parts, k, factors, shifts, peaks, -1 if undo else 1, int(round_to_odd), results)
    return result if out is None else _delivered(result, dtype, out)


def permute(source: HostArray, order: HostArray, dtype: DType, out: Out) -> HostArray:
    is_narrow = source.ndim == 1 or (source.ndim == 2 and source.shape[1] <= ROW_COLUMNS)
    if not (is_narrow and source.dtype == dtype and source.itemsize > 2 and source.flags.carray):
        return convert(source.take(order, axis=max(source.ndim - 2, 0)), dtype, out=out)
    x = out if out is not None and out.flags.carray else np.empty(source.shape, dtype)
    take(source.ravel(), order, x.ravel(), width_of(x.shape))
    return _delivered(x, dtype, out)


def scaling_call(factors: HostArray, b: HostArray, x: HostArray) -> KernelCall:
    """``convert`` with these factors, from one vector to another of its dtype."""
    (b, is_pair), (x, _) = _numbers(b), _numbers(x)
    k = 2 if is_pair else 1
    return KernelCall(kernels.rescale, (b, k, factors, None, _NO_SHIFT, 1, 0, x), b, x)


def permuting_call(order: HostArray, b: HostArray, x: HostArray) -> KernelCall:
    return KernelCall(take, (b, order, x, None), b, x, in_place=False)


def find_peaks(b: HostArray, weights: HostArray) -> HostArray:
    """``ArrayOps.peaks``. The host keeps each as the exponent that scales its column."""
    parts, peaks = _parts(b, b.dtype.kind == "c"), np.empty(b.size // len(b), np.int64)
    kernels.find_shifts(parts, len(parts) // len(b), weights, PEAK_EXPONENT, peaks)
    return peaks


def exceeds(values: HostArray, low: float, high: float) -> bool:
    return kernels.exceeds(*_numbers(values), low, high)


def weights(values: HostArray) -> HostArray:
    kernels.weigh(*_numbers(values), found := np.empty(len(values), np.int16))
    return found
