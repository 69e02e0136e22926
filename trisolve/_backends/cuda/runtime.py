"""Everything that touches CuPy's runtime: finding a GPU, memory, compiling and launching.

A solve uses allocation, memset and trisolve's own kernels. Set-up also uses CuPy's, but only on
integers and on double precision, since they flush float32's subnormals.
"""

import logging
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache, partial
from itertools import accumulate
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from ..._data.arrays import on_device
from ..._data.capture import driver, is_captured, refuse_capture, relaxed, relaxed_mode
from ..._types import Array, DeviceArray, DType, HostArray
from ...kernels.cpu.jit import import_late
from .graphs import Graphs
from .planner.layout import CACHE_LINE, THREADS
from .source import COMPILE_OPTIONS, KernelSpec

if TYPE_CHECKING:
    from cupy import RawModule
    from cupy.cuda import Event, Memory, MemoryPointer, Stream

_INSTALL = (
    "install trisolve with the extra [cuda12] or [cuda13], whichever CUDA version nvidia-smi "
    "shows, or pass device='cpu'"
)
_LEGACY_STREAM = 1  # cudaStreamLegacy
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation

_log = logging.getLogger("trisolve.compile")

Launch = Callable[..., None]
Kinds = Sequence[tuple[tuple[int, ...], DTypeLike]]  # The shapes and dtypes of some arrays.


class NoGpuError(RuntimeError):
    """A GPU was asked for and none works."""


def _cupy() -> ModuleType:
    try:
        return import_late("cupy")
    except ImportError as error:
        raise NoGpuError(f"a GPU needs CuPy, which cannot be imported; {_INSTALL}") from error


@cache
def _module(spec: KernelSpec) -> "RawModule":
    _log.info("compiling %s for the GPU, unless CuPy has kept it", spec.kernel)
    return _cupy().RawModule(code=spec.source(), options=COMPILE_OPTIONS)


class Kernel:
    """A compiled kernel on the current GPU."""

    def __init__(self, spec: KernelSpec, name: str | None, processors: int) -> None:
        self._function = _module(spec).get_function(name or spec.kernel).kernel
        self._parameters = spec.parameters(name)
        occupancy = _cupy().cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor
        self.resident_blocks: int = processors * occupancy(self._function.ptr, THREADS, 0)

    def grid(self, blocks: int) -> int:
        """That many blocks, or as many as the GPU can hold at once: they share the work."""
        return min(blocks, self.resident_blocks)

    def launch(self, blocks: int, *arguments: object) -> None:
        """Start the kernel on the ``grid`` for that many blocks.

        CuPy checks no argument, so every parameter is 8 bytes: a pointer, an i64 or a double. Pass
        contiguous arrays, memory, None, int and float; a bool would go as one byte.
        """
        self._function((self.grid(blocks),), (THREADS,), arguments)

    def bind(self, blocks: int, **last: object) -> Launch:
        """A launch that lacks only its first arguments. The last go by their names in the source.

        Integers are slow to pack, so that is done now.
        """
        function, grid, block = self._function, (self.grid(blocks),), (THREADS,)
        pack = _cupy().cuda.function.CIntptr
        named = (last[name] for name in self._parameters[-len(last) :])
        packed = tuple(pack(value) if type(value) is int else value for value in named)
        return lambda *first: function(grid, block, first + packed)


class _Activation:
    """Makes a GPU current, and the thread's mode of capture relaxed.

    It is entered on every solve, so it asks the runtime little.
    """

    __slots__ = "_capture", "_gpu", "_mode", "_needed", "_previous", "_stream"

    def __init__(self, gpu: "Gpu", needed: tuple[object, ...] = ()) -> None:
        self._gpu, self._needed, self._mode = gpu, needed, relaxed_mode()
        self._capture: AbstractContextManager[None] | None = None

    def __enter__(self) -> None:
        gpu = self._gpu
        self._previous = gpu.current_device()
        gpu.exchange_mode(self._mode)
        try:
            if self._previous != gpu.ordinal:
                gpu.set_device(gpu.ordinal)
            self._stream = gpu.current_stream(gpu.ordinal)
            if not self._needed:
                refuse_capture()
            if is_captured(self._stream):
                self._capture = gpu.graphs.joining(self._stream, self._needed)
                self._capture.__enter__()
            elif gpu.graphs.pending:
                gpu.graphs.release()
        except BaseException:
            gpu.exchange_mode(self._mode)
            gpu.set_device(self._previous)
            raise

    def __exit__(self, error: type[BaseException] | None, value: object, trace: object) -> None:
        gpu = self._gpu
        try:
            if self._capture:
                self._capture.__exit__(None, None, None)
            elif error is None and self._stream.ptr:
                gpu.hold(self._stream)
        finally:
            gpu.exchange_mode(self._mode)
            if self._previous != gpu.ordinal:
                gpu.set_device(self._previous)


class _Allocation:
    """Memory that may be freed at any moment, even during a capture: the collector chooses when."""

    def __init__(self, memory: "Memory") -> None:
        self._memory = memory

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then this module's names may be gone.
            with relaxed():
                del self._memory


@lru_cache
def _foreign_stream(ordinal: int, handle: int) -> "Stream":
    """Another library's stream on the current GPU, which has this number."""
    # CuPy can be set to read 0 as the thread's own stream, so the default one goes by its name.
    owner = SimpleNamespace(__cuda_stream__=lambda: (0, handle or _LEGACY_STREAM))
    return _cupy().cuda.Stream.from_external(owner)


class Gpu:
    """One GPU. Call its methods inside ``active()``; they work on the current stream."""

    def __init__(self, ordinal: int) -> None:
        self.cupy, self.ordinal = _cupy(), ordinal
        cuda = self.cupy.cuda
        self.current_device, self.set_device = cuda.runtime.getDevice, cuda.runtime.setDevice
        self.current_stream = cuda.get_current_stream
        self.exchange_mode = driver().cuThreadExchangeStreamCaptureMode
        self.allocate = cuda.alloc  # Bare memory from the pool is quicker to get than an array.
        self._unpooled_memory = type("UnpooledMemory", (cuda.UnownedMemory,), {})
        self.active, self.graphs = partial(_Activation, self), Graphs(cuda)
        self._kernels: dict[tuple[KernelSpec, str | None], Kernel] = {}
        self._busy: dict[int, tuple[Event, Stream]] = {}  # By the id of the stream.
        self._lock = threading.Lock()
        try:
            with self.active():
                self._processors = cuda.Device(ordinal).attributes["MultiProcessorCount"]
                self._setup_stream = cuda.Stream(non_blocking=True)
                self._check_compiler()
        except cuda.runtime.CUDARuntimeError as error:
            raise NoGpuError(
                f"GPU {ordinal} cannot be used ({error}); free it, or choose another device"
            ) from error

    def _check_compiler(self) -> None:
        try:
            self.kernel(KernelSpec("convert"), "rescale")
        except Exception as error:  # NVRTC's loader, NVRTC and the driver share no base class.
            raise NoGpuError(
                f"kernels cannot be compiled for GPU {self.ordinal} ({error}); it needs compute "
                f"capability 7.5 or later, and NVRTC: {_INSTALL}"
            ) from error

    def hold(self, stream: "Stream") -> None:
        """Keep a stream alive until the work now queued on it is done.

        The pool files freed scratch memory under the stream's handle, which the driver may give to
        a new stream while a destroyed one is still running.
        """
        with self._lock:
            if id(stream) not in self._busy:
                self._busy = {key: held for key, held in self._busy.items() if not held[0].done}
                self._busy[id(stream)] = self.cupy.cuda.Event(disable_timing=True), stream
            self._busy[id(stream)][0].record(stream)

    def synchronize(self) -> None:
        self.current_stream().synchronize()

    def fill_with_sentinel(self, memory: "MemoryPointer", size: int) -> None:
        """Set every bit of so many bytes. That is the sentinel in each format, for an unsolved x.

        Tickets, flags and peaks start from all ones too, so that one call can serve them and x.
        """
        memory.memset_async(0xFF, size, self.current_stream(self.ordinal))

    def all_ones(self, size: int, dtype: DTypeLike) -> DeviceArray:
        """New tickets, flags or peaks, in their starting state."""
        array = self.cupy.ndarray(size, dtype)  # Solves call this, and carving takes longer.
        self.fill_with_sentinel(array.data, array.nbytes)
        return array

    def each_all_ones(self, *kinds: tuple[int, DTypeLike]) -> list[DeviceArray]:
        """``all_ones`` for several sizes and dtypes, by one memset. They share no cache line."""
        return self._carved([((size,), dtype) for size, dtype in kinds], self._all_ones)

    def _all_ones(self, size: int) -> "MemoryPointer":
        self.fill_with_sentinel(memory := self.allocate(size), size)
        return memory

    def each_zeroed(self, *kinds: tuple[int, DTypeLike]) -> list[DeviceArray]:
        """``each_all_ones``, with zeros."""
        return self._carved([((size,), dtype) for size, dtype in kinds], self._zeroed)

    def _zeroed(self, size: int) -> "MemoryPointer":
        (memory := self.allocate(size)).memset_async(0, size, self.current_stream(self.ordinal))
        return memory

    @contextmanager
    def _using(self, stream: "Stream") -> Iterator[None]:
        """Leaving ``with stream`` would not bring back a stream that was chosen by ``use()``."""
        previous = self.current_stream(self.ordinal)
        try:
            stream.use()
            yield
        finally:
            previous.use()

    def setup_stream(self) -> AbstractContextManager[None]:
        """Work on a stream of its own, which does not wait for the caller's."""
        refuse_capture()
        return self._using(self._setup_stream)

    @contextmanager
    def on_stream(self, handle: int) -> Iterator[None]:
        """Make this GPU current, and with it a stream that another library owns."""
        with (
            self.cupy.cuda.Device(self.ordinal),
            self._using(_foreign_stream(self.ordinal, handle)),
        ):
            yield

    def borrowed(
        self, owner: object, address: int, shape: tuple[int, ...], dtype: DType, strides: list[int]
    ) -> DeviceArray:
        """A view of another library's memory, which holds its owner. Strides are bytes, from 0."""
        reach = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        size = 0 if 0 in shape else reach + dtype.itemsize
        memory = self.cupy.cuda.UnownedMemory(address, size, owner, self.ordinal)
        return self.cupy.ndarray(shape, dtype, self.cupy.cuda.MemoryPointer(memory, 0), strides)

    def all_persistent(self, arrays: Sequence[Array]) -> list[DeviceArray]:
        """Unpooled copies, which any stream may read at once. Only a GPU's arrays wait for it."""
        refuse_capture()
        stream = self.current_stream() if any(map(on_device, arrays)) else self._setup_stream
        copies = self.unpooled([(array.shape, array.dtype) for array in arrays])
        for array, copy in zip(arrays, copies, strict=True):
            if array.size and on_device(array):
                packed = self.cupy.ascontiguousarray(array)
                copy.data.copy_from_device_async(packed.data, copy.nbytes, stream)
            elif array.size:
                copy.set(array, stream)
        stream.synchronize()
        return copies

    def persistent(self, array: Array) -> DeviceArray:
        return self.all_persistent([array])[0]

    def table(self, array: HostArray | None) -> DeviceArray | None:
        """A copy for the next launch, which does not wait for the current stream."""
        if array is None:
            return None
        if not (stream := self.current_stream()).is_capturing():
            return self.cupy.asarray(array)  # Through pinned memory.
        (copy,) = self.unpooled([(array.shape, array.dtype)])
        copy.set(array, self._setup_stream)
        self._setup_stream.synchronize()
        with self.graphs.joining(stream, (copy,)):
            return copy

    def _carved(
        self, kinds: Kinds, allocate: Callable[[int], "MemoryPointer"]
    ) -> list[DeviceArray]:
        """Arrays in one allocation. One with no items has a null pointer."""
        sizes = [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in kinds]
        starts = [0, *accumulate(-(-own // CACHE_LINE) * CACHE_LINE for own in sizes[:-1])]
        memory = allocate(starts[-1] + sizes[-1])
        return [
            self.cupy.ndarray(*kind, memory + start if own else None)
            for kind, start, own in zip(kinds, starts, sizes, strict=True)
        ]

    def unpooled(self, kinds: Kinds) -> list[DeviceArray]:
        """Empty arrays in one allocation outside CuPy's pool, which outlasts their readers.

        The pool would hand a dropped solver's memory out again while another stream still reads
        it. cudaFree waits for the device instead.
        """
        return self._carved(kinds, self._unpooled)

    def is_unpooled(self, array: Array) -> bool:
        return on_device(array) and isinstance(array.data.mem, self._unpooled_memory)

    def _unpooled(self, size: int) -> "MemoryPointer":
        if (memory := self._memory(size)) is None:
            self.cupy.get_default_memory_pool().free_all_blocks()
            if (memory := self._memory(size)) is None:
                raise MemoryError(
                    f"GPU {self.ordinal} has no room for {size} more bytes; free memory there, or "
                    "use a narrower storage or device='cpu'"
                )
        view = self._unpooled_memory(memory.ptr, size, _Allocation(memory), self.ordinal)
        return self.cupy.cuda.MemoryPointer(view, 0)

    def _memory(self, size: int) -> "Memory | None":
        """None if the GPU is full."""
        try:
            return self.cupy.cuda.Memory(size)
        except self.cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            return None

    def kernel(self, spec: KernelSpec, name: str | None = None) -> Kernel:
        if (found := self._kernels.get((spec, name))) is None:
            refuse_capture()
            found = self._kernels[spec, name] = Kernel(spec, name, self._processors)
        return found

    def launch(self, spec: KernelSpec, name: str, threads: int, *arguments: object) -> None:
        """Start a kernel that has work for so many threads, unless that is none."""
        if threads:
            self.kernel(spec, name).launch(-(-threads // THREADS), *arguments)


_gpu = cache(Gpu)


def find_gpu(ordinal: int | None) -> Gpu:
    """The GPU with this number, or the current one."""
    runtime = _cupy().cuda.runtime
    try:
        count = runtime.getDeviceCount()
        ordinal = runtime.getDevice() if ordinal is None else ordinal
    except RuntimeError as error:
        raise NoGpuError(
            f"CUDA finds no usable GPU ({error}); install an NVIDIA driver that supports your "
            "CuPy's CUDA version, or pass device='cpu' or device='auto'"
        ) from error
    if ordinal >= count:
        raise NoGpuError(f"there is no GPU {ordinal}; use 'cuda:0' to 'cuda:{count - 1}'")
    return _gpu(ordinal)


def gpu_of(array: DeviceArray) -> Gpu:
    return _gpu(array.device.id)
