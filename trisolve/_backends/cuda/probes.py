"""The launches of ``probe.cu``. A matrix is sorted CSR on the GPU."""

from typing import Any

import numpy as np

from ..._types import DeviceArray
from .answers import Flag, Reply
from .arguments import format_of
from .runtime import gpu_of
from .source import KernelSpec

_SPEC = KernelSpec("probe")


def _arrays_of(matrix: Any) -> tuple[object, ...]:
    return matrix.indptr, matrix.indices, matrix.data, format_of(matrix.data.dtype)


def probe_by_pivots(
    matrix: Any, pivots: DeviceArray, rank: DeviceArray | None, squared: bool, bound: float
) -> tuple[DeviceArray, Flag]:
    """Random signs in the units of pivots[rank], or of their squares.

    The answer says whether those units leave no entry of the matrix above the bound.
    """
    gpu, n = gpu_of(pivots), len(pivots)
    span, flag = gpu.each_all_ones((2, np.uint64), (1, np.uint64))
    sizes, z = (pivots, format_of(pivots.dtype), rank, int(squared), n), gpu.cupy.ndarray(n, float)
    gpu.launch(_SPEC, "span_pivots", n, *sizes, span)
    arguments = *sizes, *_arrays_of(matrix), bound, span, flag, z
    gpu.launch(_SPEC, "make_probe", max(n, len(matrix.indices)), *arguments)
    return z, Flag(Reply(flag), 0, if_cleared=False)


def product(matrix: Any, z: DeviceArray) -> DeviceArray:
    """A z for a real z, computed in double precision and rounded to A's dtype."""
    y = (gpu := gpu_of(z)).cupy.ndarray(n := len(z), matrix.data.dtype)
    gpu.launch(_SPEC, "multiply_probe", n, *_arrays_of(matrix), n, z, y)
    return y


def squared_error(x: DeviceArray, z: DeviceArray) -> float:
    """The sum of |(x - z) / z|^2."""
    squares = (gpu := gpu_of(z)).cupy.ndarray(n := len(z), float)
    gpu.launch(_SPEC, "square_errors", n, x, format_of(x.dtype), n, z, squares)
    return float(Reply(squares.sum()).read()[0])
