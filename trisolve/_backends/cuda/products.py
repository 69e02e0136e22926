"""The launches of ``products.cu``; see ``Backend.sample`` and ``Backend.multiply``."""

import math

from ..._types import Array, DType
from .arguments import Items
from .planner.layout import WARP
from .runtime import Gpu
from .source import KernelSpec


def _spec(dtype: DType) -> KernelSpec:
    return KernelSpec("products", dtype, dtype)


def _batch(gpu: Gpu, array: Array, item_axes: int) -> tuple[object, ...]:
    items = Items.of(array, array.shape[:-item_axes], item_axes)
    return array, *array.strides[-item_axes:], items.stride, gpu.table(items.offsets)


def sample(gpu: Gpu, entries: tuple[Array, ...], left: Array, right: Array, out: Array) -> None:
    (*batch, size), k = out.shape, left.shape[-1]
    log_lanes = (min(k or 1, WARP) - 1).bit_length()
    arrays = *entries, *_batch(gpu, left, 2), *_batch(gpu, right, 2), out
    sizes = math.prod(batch), size, k, log_lanes
    gpu.launch(_spec(out.dtype), "sample", out.size << log_lanes, *arrays, *sizes)


def multiply(gpu: Gpu, groups: tuple[Array, ...], values: Array, x: Array, out: Array) -> None:
    *batch, n, k = out.shape
    arrays = *groups, *_batch(gpu, values, 1), *_batch(gpu, x, 2), out
    gpu.launch(_spec(out.dtype), "multiply", out.size, *arrays, math.prod(batch), n, k)
