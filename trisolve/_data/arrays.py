"""Telling CuPy data from NumPy data, and moving or packing it, without importing CuPy."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from .._types import Array, DeviceArray, DType, HostArray, SparseMatrix
from .capture import refuse_capture, relaxed
from .foreign import RawMatrix


class Layout(NamedTuple):
    """How an array lies in memory. Strides are in bytes."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, array: Array) -> "Layout":
        return cls(array.dtype, array.shape, array.strides)

    @classmethod
    def row_major(cls, dtype: DType, shape: tuple[int, ...]) -> "Layout":
        strides = [dtype.itemsize]
        for size in shape[:0:-1]:
            strides.insert(0, strides[0] * size)
        return cls(dtype, shape, tuple(strides))


def on_device(array: object) -> TypeGuard[DeviceArray]:
    """Whether this is a CuPy array. Whoever has one has imported CuPy."""
    return type(array) is not np.ndarray and isinstance(
        array, getattr(sys.modules.get("cupy"), "ndarray", ())
    )


def array_module(array: Array) -> Any:
    """NumPy or CuPy, whichever this array is of."""
    return sys.modules["cupy"] if on_device(array) else np


def is_device_sparse(matrix: object) -> TypeGuard[SparseMatrix]:
    sparse = sys.modules.get("cupyx.scipy.sparse")
    return sparse is not None and sparse.issparse(matrix)


def device_of(matrix: object) -> int | None:
    """The GPU that holds a dense or sparse array; None for the host."""
    if isinstance(matrix, RawMatrix):
        return matrix.gpu
    array = matrix.data if is_device_sparse(matrix) else matrix
    return int(array.device.id) if on_device(array) else None


def _span(array: Array) -> tuple[int, int]:
    """How many bytes of a non-empty array lie before its first entry, and how many it spans."""
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    return -sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + array.itemsize


def may_overlap(first: Array, second: Array) -> bool:
    """Whether two arrays of one kind may share memory. CuPy's test misses DLPack's views."""
    if not (on_device(first) and on_device(second)):
        return np.may_share_memory(first, second)
    (before, size), (other_before, other_size) = _span(first), _span(second)
    return -size < (first.data.ptr - before) - (second.data.ptr - other_before) < other_size


def real_dot(first: HostArray, second: HostArray) -> np.float64:
    """The real part of first^H second, for contiguous vectors in double precision.

    BLAS would wake its threads, and its sum would depend on them.
    """
    return np.einsum("i,i", first.view(np.float64), second.view(np.float64))


def to_host(array: Array) -> HostArray:
    """A CuPy array as a NumPy array, by one transfer and no kernel; anything else as it is."""
    if type(array) is np.ndarray or not on_device(array):
        return array
    with array.device, relaxed():
        refuse_capture()
        if array.size == 0 or array.flags.forc:
            return array.get(order="A")
        before, size = _span(array)
        span = np.empty(size, np.uint8)
        stream = sys.modules["cupy"].cuda.get_current_stream()
        (array.data - before).copy_to_host_async(span.ctypes.data, span.size, stream)
        stream.synchronize()
    return np.ndarray(array.shape, array.dtype, span, before, array.strides)


def packed(array: HostArray, dtype: DType) -> HostArray:
    """The array as row-major, aligned and writable, which is what kernels are compiled for."""
    return (
        array if array.dtype == dtype and array.flags.carray else np.array(array, dtype, order="C")
    )


def grown(array: HostArray, used: int, more: int) -> HostArray:
    """The array, or a longer copy, with room for ``more`` items after the ``used`` ones."""
    if used + more < len(array):
        return array
    larger = np.empty(2 * used + more + 1, array.dtype)
    larger[:used] = array[:used]
    return larger


def to_current_device(array: HostArray) -> DeviceArray:
    """A row-major copy on the current GPU, ordered on the current stream."""
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    result = sys.modules["cupy"].empty(array.shape, native)
    if array.size:
        refuse_capture()
        result.set(array.astype(native, copy=False))
    return result


def to_device_of(model: DeviceArray, array: HostArray) -> DeviceArray:
    with model.device, relaxed():
        return to_current_device(array)


def like(b: Array, x: Array) -> Array:
    """x as an array of b's kind."""
    if type(x) is type(b):
        return x
    if not on_device(b):
        return to_host(x)
    return x if on_device(x) else to_device_of(b, x)


def moved(record: Any, move: Callable[[Array], Array]) -> Any:
    """Some nested tuples with each array moved. A record with a ``moved`` of its own uses that."""
    if hasattr(record, "moved"):
        return record.moved(move)
    if isinstance(record, tuple):
        return tuple.__new__(type(record), [moved(item, move) for item in record])
    return move(record) if isinstance(record, np.ndarray) or on_device(record) else record
