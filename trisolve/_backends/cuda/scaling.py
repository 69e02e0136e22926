"""The launches of ``convert.cu``."""

from typing import Any

from .arguments import extent, strided
from .planner.layout import THREADS
from .runtime import Gpu, Launch
from .source import KernelSpec

_CONVERT = KernelSpec("convert")


def peak_finder(gpu: Gpu, b: Any) -> Launch:
    """See ``Backend.peaks``. It takes an array laid out as b, weights, and peaks of all ones."""
    kernel, (n, k) = gpu.kernel(_CONVERT, "raise_peaks"), extent(b)
    spread = min(n, max(kernel.resident_blocks * THREADS // k, 1))
    return kernel.prepared(-(-spread * k // THREADS), *strided(b), n, k, spread)


def rescale(gpu: Gpu, source: Any, result: Any, *arguments: Any) -> None:
    """``arguments`` are the kernel's, from ``take`` on."""
    arrays = source, *strided(source), result, *strided(result), *extent(source)
    gpu.kernel(_CONVERT, "rescale").launch(-(-source.size // THREADS), *arrays, *arguments)
