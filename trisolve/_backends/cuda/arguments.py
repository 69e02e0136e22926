"""CuPy arrays as ``arrays.cuh`` takes them."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..._types import DType, HostArray


def format_of(dtype: DType) -> int:
    return ord(dtype.kind) << 8 | dtype.itemsize


def strided(array: Any) -> tuple[int, ...]:
    """The format, and the strides between rows and between columns, of a vector or of blocks."""
    return format_of(array.dtype), *(array.strides[-2:] if array.ndim > 1 else (*array.strides, 0))


def extent(array: Any) -> tuple[int, ...]:
    """Its rows and columns."""
    return array.shape[-2:] if array.ndim > 1 else (array.size, 1)


class Items(NamedTuple):
    """Where each item of a batch begins, in bytes: by one stride, or else by a table."""

    stride: int
    offsets: HostArray | None = None

    @classmethod
    def of(cls, array: Any, batch: tuple[int, ...], item_axes: int) -> "Items":
        """For an array whose leading axes broadcast to the shape ``batch``."""
        own = [*zip(array.shape, array.strides, strict=True)][:-item_axes]
        strides = [0] * (len(batch) - len(own)) + [stride * (size > 1) for size, stride in own]
        axes = [axis for axis in zip(batch, strides, strict=True) if axis[0] > 1]
        if all(outer == size * stride for (_, outer), (size, stride) in pairwise(axes)):
            return cls(axes[-1][1] if axes else 0)
        steps = np.ix_(*(np.arange(size) * stride for size, stride in axes))
        return cls(0, np.ravel(sum(steps)))

    def table(self, cupy: Any) -> Any:
        """``asarray`` copies through pinned memory, so it does not wait for the stream."""
        return None if self.offsets is None else cupy.asarray(self.offsets)
