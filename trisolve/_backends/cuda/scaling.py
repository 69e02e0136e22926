"""The launches of ``convert.cu``, and arrays as ``scaling.cuh`` takes them."""

from typing import Any

from ..._data.formats import DType
from .planner.layout import THREADS
from .runtime import Gpu
from .source import Unit

_UNIT = Unit("convert")


def format_of(dtype: DType) -> int:
    return ord(dtype.kind) << 8 | dtype.itemsize


def strided(array: Any) -> tuple[Any, ...]:
    """The array, its format, its two strides, its rows and its columns."""
    if array.ndim == 1:
        return array, format_of(array.dtype), *array.strides, 0, array.size, 1
    return array, format_of(array.dtype), *array.strides, *array.shape


def raise_peaks(gpu: Gpu, b: tuple[Any, ...], weights: Any, peaks: Any) -> None:
    """See ``Backend.peaks``. b is ``strided``, and ``peaks`` arrives as all ones."""
    kernel, (n, k) = gpu.kernel(_UNIT, "raise_peaks"), b[-2:]
    spread = min(n, max(kernel.resident_blocks * THREADS // k, 1))
    kernel.launch(-(-spread * k // THREADS), *b, weights, spread, peaks)


def rescale(gpu: Gpu, source: Any, dtype: DType, *arguments: Any) -> Any:
    """A new array. ``arguments`` are the kernel's, from ``take`` to ``sticky``."""
    result, kernel = gpu.cupy.ndarray(source.shape, dtype), gpu.kernel(_UNIT, "rescale")
    kernel.launch(
        -(-source.size // THREADS), *strided(source), *arguments, result, format_of(dtype)
    )
    return result
