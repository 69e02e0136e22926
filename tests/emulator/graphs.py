"""Stream capture: work is recorded instead of done, and a graph replays it on the same addresses.

A graph keeps no memory alive. A replay that would touch memory which has been freed is an error.
"""

import ctypes
from collections import Counter
from itertools import count

from .kernels import KernelError

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
UNSUPPORTED = 900  # cudaErrorStreamCaptureUnsupported


class Graph:
    def __init__(self):
        self.mode, self.nodes, self.destructors = RELAXED, [], []


class Captures:
    """The part of the device that captures. The methods in camel case are the runtime's."""

    def __init__(self):
        self.capturing, self._graphs, self._users = {}, {}, Counter()  # By stream, and by handle.
        self._numbers = count(1)

    def enqueue(self, what, stream, work, addresses=()):
        """Do some work, or record it with the allocations that it touches."""
        if stream in self.capturing:
            blocks = [block for address in addresses if (block := self.block_at(address))]
            self._graphs[self.capturing[stream]].nodes.append((what, work, blocks))
        elif not self.is_replaying:
            self.log.append((what, stream))
            work()

    def refuse_during_capture(self, stream=None):
        """A wait for a captured stream fails. So does cudaMalloc, unless someone is relaxed."""
        strict = any(self._graphs[graph].mode != RELAXED for graph in self.capturing.values())
        if stream in self.capturing or (stream is None and strict and self.mode != RELAXED):
            raise self._runtime.CUDARuntimeError(UNSUPPORTED)

    @property
    def mode(self):
        return getattr(self._thread, "mode", GLOBAL)

    def _hold(self, graph):
        self._graphs[handle := next(self._numbers)] = graph
        self._users[graph] += 1
        return handle

    def with_mode(self, begin_capture):
        """Wrap that method of streams, since an optional argument does not pass a capsule."""

        def begin(stream, mode=RELAXED):
            begin_capture(stream, mode)
            self._graphs[self.capturing[stream.ptr]].mode = mode

        return begin

    def streamBeginCapture(self, stream):
        self.capturing[stream] = self._hold(Graph())

    def streamEndCapture(self, stream):
        return self.capturing.pop(stream)

    def streamIsCapturing(self, stream):
        return stream in self.capturing

    def graphInstantiate(self, handle):
        return self._hold(self._graphs[handle])

    def graphLaunch(self, handle, stream):
        for what, work, blocks in self._graphs[handle].nodes:
            if not all(self.block_at(block[0]) == block for block in blocks):
                raise KernelError(f"a graph's {what} touches memory that has been freed")
            self.enqueue(what, stream, work)

    def graphDestroy(self, handle):
        self._users[graph := self._graphs.pop(handle)] -= 1
        if not self._users[graph]:
            del self._users[graph]
            for destroy, pointer in graph.destructors:
                ctypes.CFUNCTYPE(None, ctypes.c_void_p)(destroy)(pointer)

    graphExecDestroy = graphDestroy

    def graphUpload(self, handle, stream):
        return None

    # What driver.cpp forwards to.

    def exchange_mode(self, mode):
        previous, self._thread.mode = self.mode, mode
        return previous

    def captured_graph(self, stream):
        return self.capturing.get(stream, 0)

    def retain(self, handle, destroy, pointer):
        self._graphs[handle].destructors.append((destroy, pointer))
        return 0
