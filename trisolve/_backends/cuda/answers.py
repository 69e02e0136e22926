"""What kernels find out for the host. All that a stream owes comes with one wait."""

import threading
from typing import NamedTuple
from weakref import ref

import numpy as np

from ..._data.arrays import array_module
from ..._data.capture import refuse_capture, relaxed
from ..._types import DeviceArray, HostArray


class _Owed(threading.local):
    """A thread's replies that have not been downloaded."""

    def __init__(self) -> None:
        self.replies: list[ref[Reply]] = []


_owed = _Owed()


class Reply:
    """A contiguous vector for the host. Make it after its last launch, on the same stream."""

    def __init__(self, array: DeviceArray) -> None:
        self._array, self._ordinal, self._is_here = array, array.device.id, False
        self._stream = array_module(array).cuda.get_current_stream(self._ordinal)
        _owed.replies = [own for own in _owed.replies if (reply := own()) and not reply._is_here]
        _owed.replies.append(ref(self))

    def read(self) -> HostArray:
        """The first call waits, unless a later reply of this thread and stream has been read."""
        if not self._is_here:
            others = (own() for own in _owed.replies)
            self._download([self, *(own for own in others if own and self._takes_along(own))])
        return self._array

    def counts(self) -> HostArray:
        """For counters of uint32 that started as all ones."""
        return self.read() + np.uint32(1)

    def _takes_along(self, other: "Reply") -> bool:
        is_beside = other._ordinal == self._ordinal and other._stream.ptr == self._stream.ptr
        return is_beside and other is not self and not other._is_here

    def _download(self, replies: list["Reply"]) -> None:
        """Through pinned memory, since a copy to any other waits by itself."""
        arrays = [own._array for own in replies]
        pinned = array_module(self._array).cuda.alloc_pinned_memory
        with self._array.device, relaxed():
            refuse_capture()
            buffers = [pinned(max(array.nbytes, 1)) for array in arrays]
            try:
                for array, buffer in zip(arrays, buffers, strict=True):
                    array.data.copy_to_host_async(buffer.ptr, array.nbytes, self._stream)
            finally:
                self._stream.synchronize()  # Until then the buffers must not return to their pool.
        for own, array, buffer in zip(replies, arrays, buffers, strict=True):
            own._array, own._is_here = np.frombuffer(buffer, array.dtype, array.size).copy(), True


class Flag(NamedTuple):
    """An ``Answer`` that is true if a word is cleared, or else if it is not."""

    reply: Reply
    at: int
    if_cleared: bool = True

    def __bool__(self) -> bool:
        return bool(self.reply.read()[self.at] == 0) == self.if_cleared
