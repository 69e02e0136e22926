"""Which back end a call gets."""

from collections.abc import Callable
from typing import Any, TypeVar

from .._data.arrays import array_module, device_of, on_device
from .._data.options import Options
from .._types import Array
from .base import ArrayOps, Backend
from .cpu.backend import CpuBackend
from .cpu.ops import HOST
from .cuda.backend import CudaBackend
from .cuda.runtime import NoGpuError

Result = TypeVar("Result")


def backend_at(ordinal: int | None) -> Backend:
    """The back end of the GPU with this number, or for None of the host."""
    return CpuBackend(None) if ordinal is None else CudaBackend(ordinal)


def ops_for(array: Array) -> ArrayOps:
    """What works on arrays where this one lies."""
    return CudaBackend(device_of(array)) if on_device(array) else HOST


def where_room(work: Callable[[Any], Result], place: Any) -> Result:
    """Return ``work(place)``; or if a GPU lacks the memory for that, ``work(place.on_host())``.

    Set-up needs several times the memory of its result. The place is a back end, a sparsity or an
    updater, and is its own ``on_host()`` if the host already does its work.
    """
    try:
        return work(place)
    except MemoryError:
        if (host := place.on_host()) is place:
            raise
    return work(host)


def set_up(backend: Backend, build: Callable[..., Any], finish: Any = lambda built: built) -> Any:
    """Return ``finish(build(backend))``, from inside ``active()`` and where there is room."""
    with backend.active():
        return where_room(lambda own: finish(build(own)), backend)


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


def copy_of(array: Array) -> Array:
    """A row-major copy of real or complex numbers. CuPy's own kernels may flush subnormals."""
    out = array_module(array).empty(array.shape, array.dtype)
    return ops_for(array).convert(array, array.dtype, out=out)
