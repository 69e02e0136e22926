"""Two GPUs made of host memory, under real CuPy. Work is done at once, and logged."""

import ctypes
import sys
import threading
import time
from collections import deque
from contextlib import contextmanager
from functools import cache
from itertools import count
from types import SimpleNamespace

import numpy as np

from trisolve._data.arrays import on_device

from . import libraries, operations
from .capsules import redirect
from .kernels import KernelError, kernel

OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
DEVICE_TO_HOST, DEVICE_TO_DEVICE = 2, 3  # Of cudaMemcpyKind.
ATTRIBUTES = {16: 2, 75: 9, 76: 0}  # Processors, and the compute capability.


class HostDevice:
    """The methods in camel case stand in for those of CuPy's runtime and driver modules."""

    def __init__(self, runtime):
        self._runtime, self._thread, self._handles = runtime, threading.local(), count(4096)
        self._events, self._buffers = {}, {}
        self._fault = None
        self.rehearsal = operations.Rehearsal()
        self.log = deque(maxlen=256)  # (what, stream)
        self.transferred = 0  # Bytes to and from the host.
        self.capturing = set()
        self.capacity = 2**62
        self.occupancy = 3  # Blocks on a processor.
        self.grid = None  # Of the last launch.
        self.reset()

    def reset(self, seed=0, canonical_nans=None):
        """Make the next launches repeatable. By default they alternate between the NaN models."""
        self._seeds, self._canonical = count(seed), canonical_nans
        self.log.clear()

    @contextmanager
    def planted(self, fault):
        """Run the kernels from a copy of their source that ``fault`` has rewritten."""
        self._fault = fault
        try:
            yield
        finally:
            self._fault = None

    @contextmanager
    def stubbed(self):
        """Launches and memsets do nothing, so that the host's part of a solve can be timed."""
        self.launchKernel = self.memsetAsync = self._ignore
        try:
            yield
        finally:
            del self.launchKernel, self.memsetAsync
            vars(self._thread).pop("launch", None)

    @property
    def allocated(self):
        return sum(buffer.nbytes for buffer in list(self._buffers.values()))

    def checked_modules(self, raw_module):
        """Wrap ``RawModule``, to see each launch's source and arguments before they are packed."""
        thread = self._thread

        class Module:
            def __init__(self, *, code, options):
                self._code, self._real = code, raw_module(code=code, options=options)

            def get_function(self, name):
                real = self._real.get_function(name).kernel

                def launch(grid, block, arguments):
                    thread.launch = self._code, name, arguments
                    real(grid, block, arguments)

                launch.ptr = real.ptr
                return SimpleNamespace(kernel=launch)

        return Module

    def launchKernel(self, _, grid, gy, gz, threads, ty, tz, shared, stream, packed, extra):
        if (launch := vars(self._thread).pop("launch", None)) is None:
            self.rehearsal.skip_kernel("one of CuPy's own kernels")
            self.log.append(("cupy", stream))
            return
        source, name, arguments = launch
        homes = {argument.device.id for argument in arguments if on_device(argument)}
        if homes - {self.getDevice()} or (gy, gz, ty, tz) != (1, 1, 1, 1):
            raise KernelError(f"{name} is launched on the wrong device, or in several dimensions")
        self.log.append((name, stream))
        self.grid = grid
        seed = next(self._seeds) % 2**32
        canonical = seed.bit_count() % 2 if self._canonical is None else self._canonical
        source = self._fault(source) if self._fault else source
        kernel(source, name).run(arguments, packed, grid, threads, seed, canonical)

    def occupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared):
        return self.occupancy

    def malloc(self, size):
        if self.capacity < 2**62 and self.allocated + size > self.capacity:
            raise self._runtime.CUDARuntimeError(OUT_OF_MEMORY)
        return self.hostAlloc(size, 0)

    def hostAlloc(self, size, flags):
        buffer = np.empty(size + 256, np.uint8)
        buffer[: 2**26] = 0x3C  # A finite number in every format.
        address = buffer.ctypes.data + 255 & -256
        self._buffers[address] = buffer
        return address

    def free(self, address):
        del self._buffers[address]

    freeHost = free

    def memcpyAsync(self, target, source, size, kind, stream):
        if self.rehearsal.skipped:  # The source may hold no values yet.
            if kind == DEVICE_TO_HOST:
                raise operations.ValuesNeededError
            return
        self.log.append(({1: "upload", 2: "download"}.get(kind, "copy"), stream))
        self.transferred += size * (kind != DEVICE_TO_DEVICE)
        ctypes.memmove(target, source, size)

    def memcpy(self, target, source, size, kind):
        self.memcpyAsync(target, source, size, kind, 0)
        self.deviceSynchronize()

    def memsetAsync(self, target, byte, size, stream):
        self.log.append(("memset", stream))
        ctypes.memset(target, byte, size)

    def memset(self, target, byte, size):
        self.memsetAsync(target, byte, size, 0)

    def streamSynchronize(self, stream):
        self.log.append(("synchronize", stream))

    def deviceSynchronize(self):
        self.streamSynchronize(None)

    def streamIsCapturing(self, stream):
        return stream in self.capturing

    def getDeviceCount(self):
        return 2

    def getDevice(self):
        return getattr(self._thread, "device", 0)

    def setDevice(self, ordinal):
        if not 0 <= ordinal < self.getDeviceCount():
            raise self._runtime.CUDARuntimeError(101)
        self._thread.device = ordinal

    def deviceCanAccessPeer(self, ordinal, other):
        return 0

    def deviceGetAttribute(self, attribute, ordinal):
        return ATTRIBUTES.get(attribute, 0)

    def getDeviceProperties(self, ordinal):
        return {"name": b"emulated device", "warpSize": 32}

    def driverGetVersion(self):
        return 13000

    runtimeGetVersion = driverGetVersion

    def pointerGetMemoryType(self, address):
        return 0  # Unregistered host memory.

    def eventRecord(self, event, stream):
        self._events[event] = time.perf_counter()

    def eventElapsedTime(self, start, end):
        return 1e3 * (self._events[end] - self._events[start])

    def eventDestroy(self, event):
        self._events.pop(event, None)

    def eventQuery(self, event):
        return 0

    def _new_handle(self, *_):
        return next(self._handles)

    def _ignore(self, *_):
        return None

    streamCreate = streamCreateWithFlags = streamCreateWithPriority = _new_handle
    eventCreate = eventCreateWithFlags = _new_handle
    moduleLoad = moduleLoadData = moduleGetFunction = _new_handle
    _ensure_context = streamDestroy = eventSynchronize = moduleUnload = _ignore


@cache
def install():
    """Put CuPy on the host-memory device, for the rest of this process."""
    if "cupy" in sys.modules:
        raise RuntimeError("the emulated device must be installed before CuPy is imported")
    from cupy_backends.cuda.api import driver, runtime

    device = HostDevice(runtime)
    redirect([runtime, driver], device)
    import cupy

    cupy.RawModule = device.checked_modules(cupy.RawModule)
    operations.supply(cupy, device.rehearsal)
    libraries.supply(device.rehearsal)
    return device
