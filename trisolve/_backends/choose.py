"""Which back end a call gets."""

from .._data.arrays import device_of
from .._data.options import Options
from .base import Backend
from .cpu.backend import CpuBackend
from .cuda.backend import CudaBackend
from .cuda.runtime import NoGpuError


def backend_at(ordinal: int | None) -> Backend:
    """The back end of the GPU with this number, or for None of the host."""
    return CpuBackend(None) if ordinal is None else CudaBackend(ordinal)


def backend_for(options: Options, A: object = None) -> Backend:
    """The back end that ``device`` asks for; by default, the one where A lives."""
    gpu = device_of(A)
    if options.device == "cpu" or (options.device is None and gpu is None):
        return CpuBackend(options.threads)
    _, _, number = (options.device or "").partition(":")
    try:
        return CudaBackend(int(number) if number else gpu)
    except NoGpuError:
        if options.device != "auto":
            raise
        return CpuBackend(options.threads)
