"""Scaling, rounding and permuting on the host; see ``ArrayOps``."""

import numpy as np

from ..._data.arrays import packed
from ..._data.formats import PEAK_EXPONENT, carrier, complex_if, component, holds, own_format
from ..._types import DType, HostArray, Out
from ...kernels.cpu.calls import KernelCall
from ...kernels.cpu.convert import NO_PEAK, raise_peaks, rescale
from ...kernels.cpu.elements import width_of
from ...kernels.cpu.gather import take
from ...kernels.cpu.lanes import ROW_COLUMNS


def _real_columns(array: HostArray) -> HostArray:
    columns = array[:, None] if array.ndim == 1 else array.reshape(-1, array.shape[-1])
    return carrier(columns.view(component(array.dtype)))


def _floating(array: HostArray, is_complex: bool) -> HostArray:
    return packed(array, complex_if(is_complex, own_format(array.dtype)))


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
    unscaled = factors is None and shifts is None and peaks is None
    if conjugate and source.dtype.kind == "c":
        source = source.conj()
    if unscaled and source.dtype == dtype:
        return _delivered(source, dtype, out)
    source = _floating(source, dtype.kind == "c")
    if unscaled and source.itemsize > 2 and holds(component(dtype), component(source.dtype)):
        return _delivered(source, dtype, out)
    result = out if out is not None and out.flags.carray else np.empty(source.shape, dtype)
    parts = _real_columns(source)
    columns = np.zeros(parts.shape[1], np.int64)
    if peaks is not None:
        columns += np.repeat(PEAK_EXPONENT - peaks, len(columns) // len(peaks)) * (
            -1 if undo else 1
        )
    rescale(parts, factors, shifts, columns, int(round_to_odd), _real_columns(result))
    return _delivered(result, dtype, out)


def permute(source: HostArray, order: HostArray, dtype: DType, out: Out) -> HostArray:
    is_narrow = source.ndim == 1 or (source.ndim == 2 and source.shape[1] <= ROW_COLUMNS)
    if not (is_narrow and source.dtype == dtype and source.itemsize > 2 and source.flags.carray):
        return convert(source.take(order, axis=max(source.ndim - 2, 0)), dtype, out=out)
    x = out if out is not None and out.flags.carray else np.empty(source.shape, dtype)
    take(source.ravel(), order, x.ravel(), width_of(x.shape))
    return _delivered(x, dtype, out)


def scaling_call(factors: HostArray, b: HostArray, x: HostArray) -> KernelCall:
    """``convert`` with these factors, from one vector to another of its dtype."""
    b, x = _real_columns(b), _real_columns(x)
    return KernelCall(rescale, (b, factors, None, np.zeros(b.shape[1], np.int64), 0, x), b, x)


def permuting_call(order: HostArray, b: HostArray, x: HostArray) -> KernelCall:
    return KernelCall(take, (b, order, x, None), b, x, in_place=False)


def find_peaks(b: HostArray, weights: HostArray) -> HostArray:
    parts = _real_columns(_floating(b, b.dtype.kind == "c"))
    peaks = np.full(parts.shape[1], NO_PEAK)
    raise_peaks(parts, weights, peaks)
    return np.maximum(peaks[::2], peaks[1::2]) if b.dtype.kind == "c" else peaks
