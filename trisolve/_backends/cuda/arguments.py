"""CuPy arrays as ``arrays.cuh`` takes them."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..._data.arrays import Layout
from ..._types import DeviceArray, DType, HostArray


def format_of(dtype: DType) -> int:
    return ord(dtype.kind) << 8 | dtype.itemsize


def indices_of(array: DeviceArray | None) -> tuple[DeviceArray | None, int]:
    """The arguments for ``Indices``, of int32 or int64."""
    return array, int(array is not None and array.itemsize == 8)


def strided(array: DeviceArray | Layout, prefix: str = "") -> dict[str, int]:
    """The arguments for a ``Strided``, of a vector or of blocks. Their names get the prefix."""
    rows, columns = array.strides[-2:] if len(array.shape) > 1 else (*array.strides, 0)
    fields = {"format": format_of(array.dtype), "row_stride": rows, "column_stride": columns}
    return {prefix + name: value for name, value in fields.items()}


def extent(array: DeviceArray | Layout) -> tuple[int, ...]:
    """The rows and columns of a vector or of blocks."""
    return array.shape[-2:] if len(array.shape) > 1 else (*array.shape, 1)


class Items(NamedTuple):
    """Where each item of a batch begins, in bytes: by one stride, or else by a table."""

    stride: int
    offsets: HostArray | None = None

    @classmethod
    def of(cls, array: DeviceArray | Layout, batch: tuple[int, ...], item_axes: int) -> "Items":
        """The items of an array whose leading axes broadcast to the shape ``batch``."""
        own = [*zip(array.shape, array.strides, strict=True)][:-item_axes]
        strides = [0] * (len(batch) - len(own)) + [stride * (size > 1) for size, stride in own]
        axes = [axis for axis in zip(batch, strides, strict=True) if axis[0] > 1]
        if all(outer == size * stride for (_, outer), (size, stride) in pairwise(axes)):
            return cls(axes[-1][1] if axes else 0)
        steps = np.ix_(*(np.arange(size) * stride for size, stride in axes))
        return cls(0, np.ravel(sum(steps)))
