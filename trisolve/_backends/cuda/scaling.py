"""The launches of ``convert.cu``, and arrays as ``scaling.cuh`` takes them."""

from typing import Any

from ..._data.formats import DType
from .planner.layout import THREADS
from .runtime import Gpu, Launch
from .source import KernelSpec

_CONVERT = KernelSpec("convert")


def format_of(dtype: DType) -> int:
    return ord(dtype.kind) << 8 | dtype.itemsize


def strided(array: Any) -> tuple[int, ...]:
    """The array's format, its two strides, its rows and its columns."""
    if array.ndim == 1:
        return format_of(array.dtype), *array.strides, 0, array.size, 1
    return format_of(array.dtype), *array.strides, *array.shape


def peak_finder(gpu: Gpu, b: Any, weights: Any) -> Launch:
    """See ``Backend.peaks``. It takes an array that lies as b does, and peaks of all ones."""
    kernel, n, k = gpu.kernel(_CONVERT, "raise_peaks"), len(b), b.size // len(b)
    spread = min(n, max(kernel.resident_blocks * THREADS // k, 1))
    return kernel.prepared(-(-spread * k // THREADS), *strided(b), weights, spread)


def rescale(gpu: Gpu, source: Any, dtype: DType, *arguments: Any) -> Any:
    """A new array. ``arguments`` are the kernel's, from ``take`` to ``round_to_odd``."""
    result, kernel = gpu.cupy.ndarray(source.shape, dtype), gpu.kernel(_CONVERT, "rescale")
    kernel.launch(
        -(-source.size // THREADS), source, *strided(source), *arguments, result, format_of(dtype)
    )
    return result
