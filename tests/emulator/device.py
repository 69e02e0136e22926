"""Two GPUs made of host memory, under real CuPy. Work is done at once, and logged."""

import ctypes
import sys
import threading
import time
from collections import deque
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from types import SimpleNamespace

import numpy as np

from trisolve._data.arrays import on_device

from . import libraries, operations
from .capsules import redirect
from .compiler import driver_for
from .graphs import Captures
from .kernels import KernelError, kernel

OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
DEVICE_TO_HOST, DEVICE_TO_DEVICE, BY_ADDRESS = 2, 3, 4  # Of cudaMemcpyKind.
ATTRIBUTES = {16: 2, 75: 9, 76: 0}  # Processors, and the compute capability.


class HostDevice(Captures):
    """The methods in camel case stand in for those of CuPy's runtime and driver modules."""

    def __init__(self, runtime):
        super().__init__(driver_for(self))
        self._runtime, self._thread, self._handles = runtime, threading.local(), count(4096)
        self._events, self._buffers = {}, {}
        self._blocks = {}  # By address: a number that no other allocation has, and the size.
        self._fault, self._shortcuts = None, {}
        self.rehearsal = operations.Rehearsal(self)
        self.log = deque(maxlen=2**14)  # (what, stream)
        self.transferred = 0  # Bytes to and from the host.
        self.traffic = 0  # Bytes that launches read and wrote. For CuPy's, those of their arrays.
        self.allocated = self.peak = 0  # Bytes of the device's memory.
        self.tape, self.is_replaying = None, False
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
    def with_shortcuts(self, **shortcuts):
        """Kernels of these names are not emulated: a function gets their arguments, for NumPy."""
        self._shortcuts = shortcuts
        try:
            yield
        finally:
            self._shortcuts = {}

    @contextmanager
    def recording(self):
        """Give a tape of all that the host learns from the device."""
        self.tape = deque()
        try:
            yield self.tape
        finally:
            self.tape = None

    @contextmanager
    def replaying(self, tape):
        """The device does nothing, and the host learns what the tape says.

        So the host's part of the same calls can be timed with nothing else in its caches.
        """
        self.tape, self.is_replaying = tape.copy(), True
        try:
            yield
        finally:
            self.tape, self.is_replaying = None, False

    @contextmanager
    def stubbed(self):
        """Launches and memsets do nothing, so that the host's part of a solve can be timed."""
        self.launchKernel = self.memsetAsync = self._ignore
        try:
            yield
        finally:
            del self.launchKernel, self.memsetAsync
            vars(self._thread).pop("launch", None)

    def block_at(self, address):
        """The start and the number of the allocation that holds an address, if one does."""
        for start, (number, size) in list(self._blocks.items()):
            if start <= address < start + size:
                return start, number
        return None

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
            if not self.rehearsal.scanning:
                self.enqueue("cupy", stream, self._ignore)
            return
        source, name, arguments = launch
        homes = {argument.device.id for argument in arguments if on_device(argument)}
        if homes - {self.getDevice()} or (gy, gz, ty, tz) != (1, 1, 1, 1):
            raise KernelError(f"{name} is launched on the wrong device, or in several dimensions")
        self.grid = grid
        if self.is_replaying:
            return
        if shortcut := self._shortcuts.get(name):
            self.traffic += operations.bytes_of(arguments)
            self.enqueue(name, stream, lambda: shortcut(*operations.seen(arguments)))
            return
        source = self._fault(source) if self._fault else source
        run, addresses = kernel(source, name).launch(arguments, packed, grid, threads)

        def work():
            seed = next(self._seeds) % 2**32
            canonical = seed.bit_count() % 2 if self._canonical is None else self._canonical
            self.traffic += run(seed, canonical)

        self.enqueue(name, stream, work, addresses)

    def occupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared):
        return self.occupancy

    def malloc(self, size):
        self.refuse_during_capture()
        if self.allocated + size > self.capacity:
            raise self._runtime.CUDARuntimeError(OUT_OF_MEMORY)
        self._blocks[address := self.hostAlloc(size, 0)] = self._new_handle(), size
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        return address

    def hostAlloc(self, size, flags):
        buffer = np.empty(size + 256, np.uint8)
        buffer[: 0 if self.is_replaying else 2**26] = 0x3C  # A finite number in every format.
        address = buffer.ctypes.data + 255 & -256
        self._buffers[address] = buffer
        return address

    def free(self, address):
        self.refuse_during_capture()
        self.allocated -= self._blocks.pop(address)[1]
        self.freeHost(address)

    def freeHost(self, address):
        del self._buffers[address]

    def memcpyAsync(self, target, source, size, kind, stream):
        if kind == BY_ADDRESS:
            kind = bool(self.block_at(target)) + 2 * bool(self.block_at(source))
        self.transferred += size * (kind != DEVICE_TO_DEVICE)
        self.traffic += 2 * size * (kind == DEVICE_TO_DEVICE)
        work = partial(ctypes.memmove, target, source, size)
        what = {1: "upload", 2: "download"}.get(kind, "copy")
        skipped = self.rehearsal.skipped  # Then the source may hold no values yet.
        self.enqueue(what, stream, self._ignore if skipped else work, (target, source))
        if skipped and kind == DEVICE_TO_HOST:
            self.streamSynchronize(stream)
            raise operations.ValuesNeededError
        if kind == DEVICE_TO_HOST and self.is_replaying:
            ctypes.memmove(target, self.tape.popleft(), size)
        elif kind == DEVICE_TO_HOST and self.tape is not None:
            self.tape.append(ctypes.string_at(target, size))

    def memcpy(self, target, source, size, kind):
        self.memcpyAsync(target, source, size, kind, 0)
        self.deviceSynchronize()

    def memsetAsync(self, target, byte, size, stream):
        self.traffic += size
        self.enqueue("memset", stream, partial(ctypes.memset, target, byte, size), [target])

    def memset(self, target, byte, size):
        self.memsetAsync(target, byte, size, 0)

    def streamSynchronize(self, stream):
        self.refuse_wait(stream)
        self.log.append(("synchronize", stream))

    def deviceSynchronize(self):
        self.streamSynchronize(None)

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
        if stream in self.capturing:
            raise KernelError("an event that is recorded during capture cannot be asked about")
        self._events[event] = time.perf_counter()

    def eventElapsedTime(self, start, end):
        return 1e3 * (self._events[end] - self._events[start])

    def eventDestroy(self, event):
        self._events.pop(event, None)

    def eventQuery(self, event):
        self.refuse_during_capture()
        return 0

    def _new_handle(self, *_):
        return next(self._handles)

    def _ignore(self, *_):
        return None

    def streamCreateWithFlags(self, flags, priority=0):
        handle = self._new_handle()
        self.non_blocking.update([handle] * flags)
        return handle

    streamCreate, streamCreateWithPriority = _new_handle, streamCreateWithFlags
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
    cupy.cuda.Stream.begin_capture = device.with_mode(cupy.cuda.Stream.begin_capture)
    operations.supply(cupy, device.rehearsal)
    libraries.supply(device.rehearsal)
    return device
