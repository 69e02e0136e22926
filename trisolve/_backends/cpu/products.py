"""The calls of ``kernels/cpu/products.py``; see ``Backend.sample`` and ``Backend.multiply``."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from ..._data.arrays import packed
from ..._data.formats import FLOAT32, carrier, promote
from ..._types import Array, DType
from ...kernels.cpu import products
from ...kernels.cpu.lanes import COLUMNS
from .threads import in_ranges, threads_for


@cache
def _arithmetic(dtype: DType) -> Array:
    return np.empty(0, promote(dtype, FLOAT32))


def _run(
    kernel: Callable[..., None], indices: tuple[Array, ...], size: int, *arrays: Array
) -> None:
    """The second of the arrays is a batch of blocks. ``size`` results are shared among threads."""
    (*batch, _, k), dtype = arrays[1].shape, arrays[1].dtype
    items = math.prod(batch)
    flat = (carrier(packed(array, dtype).reshape(items, -1)) for array in arrays)
    work = partial(kernel, *indices, *flat, _arithmetic(dtype), None if k == 1 else k)
    in_ranges(work, size, threads_for(items * len(indices[-1]) * -(-k // COLUMNS)))


def sample(entries: tuple[Array, ...], left: Array, right: Array, out: Array) -> None:
    _run(products.sample, entries, out.shape[-1], left, right, out)


def multiply(groups: tuple[Array, ...], values: Array, x: Array, out: Array) -> None:
    _run(products.multiply, groups, out.shape[-2], values, x, out)
