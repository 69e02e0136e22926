"""A CUDA kernel on the emulated machine, with its arguments checked against its signature."""

import ctypes
import re
from functools import cache
from itertools import count, takewhile

import numpy as np

from trisolve._backends.cuda.source import read
from trisolve._data.arrays import on_device

from .compiler import HERE, library

CHECKED = (
    "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0",
    "--param=asan-stack=0",
    "--param=asan-globals=0",
)


class KernelError(Exception):
    """The kernel deadlocked, left its bounds, or broke a rule of warps and blocks."""


@cache
def _machine():
    machine = library((HERE / "machine.cpp").read_text(), "-O2", "-fno-optimize-sibling-calls")
    pointer, number = ctypes.c_void_p, ctypes.c_uint
    machine.run.argtypes = [pointer] * 2 + [number] * 2 + [pointer] + [number] * 2 + [ctypes.c_bool]
    machine.run.restype, machine.traffic.restype = ctypes.c_char_p, ctypes.c_size_t
    return machine


def _is_memory(argument):
    return type(argument).__name__ == "MemoryPointer"


def _extent(array):
    """The pool rounds sizes up, so the end of bare memory is exact only without it."""
    if _is_memory(array):
        return array.ptr, array.mem.ptr + array.mem.size
    if not array.size:
        return 0, 0
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    low = array.data.ptr + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + array.itemsize


def _fits(argument, kind, size):
    """Whether CuPy's packing of an argument is what the parameter reads."""
    if kind != "p":
        return (
            size == 8
            and type(argument).__name__ in {"i": ("int", "CIntptr"), "f": ("float",)}[kind]
        )
    if argument is None or _is_memory(argument):
        return True
    if not on_device(argument):
        return False
    record = argument.itemsize * argument.shape[-1]
    return size == 0 or (argument.flags.c_contiguous and size in (argument.itemsize, record))


class Kernel:
    def __init__(self, source, name):
        if source.count(read("ptx.cuh")) != 1:
            raise KernelError(f"{name} does not start from ptx.cuh")
        source = source.replace(read("ptx.cuh"), (HERE / "ptx.h").read_text())
        self.name = name
        bounds = re.search(rf"__launch_bounds__\(([^,)]+)[^)]*\)\s*({name}|KERNEL)\(", source)
        source += f"\nEXPORT({name}, {bounds[1] if bounds else 1024})\n"
        self._library = library(source, "-O1", *CHECKED, _machine()._name)
        self._library.signature.restype = ctypes.POINTER(ctypes.c_int)
        words = self._library.signature()
        self._signature = [
            (chr(w >> 8), w & 255) for w in takewhile(bool, (words[i] for i in count()))
        ]

    def check(self, arguments):
        if len(arguments) != len(self._signature):
            raise KernelError(f"{self.name} takes {len(self._signature)} arguments")
        for at, (argument, parameter) in enumerate(zip(arguments, self._signature, strict=True)):
            if not _fits(argument, *parameter):
                raise KernelError(f"argument {at} of {self.name} does not fit {parameter}")

    def launch(self, arguments, packed, grid, threads):
        """What runs the kernel for a seed and a model of NaN; and the addresses that it is given.

        A run returns the bytes that it read and wrote. The kernel reads a copy of ``packed``,
        CuPy's array of pointers to its 8-byte arguments. ``arguments`` gives its bounds, and is not
        kept alive.
        """
        self.check(arguments)
        if threads > self._library.most_threads():
            raise KernelError(f"{self.name} is launched with more threads than its launch bounds")
        extents = [_extent(a) for a in arguments if on_device(a) or _is_memory(a)]
        ranges, entry = (
            np.array(extents, np.uint64),
            ctypes.cast(self._library.entry, ctypes.c_void_p),
        )
        given = (ctypes.c_void_p * len(arguments)).from_address(packed)
        words = np.array([ctypes.c_uint64.from_address(at).value for at in given], np.uint64)

        def run(seed, canonical):
            pointers = words.ctypes.data + 8 * np.arange(len(words))
            bounds = ranges.ctypes.data, len(ranges)
            failure = _machine().run(
                entry, pointers.ctypes.data, grid, threads, *bounds, seed, canonical
            )
            if failure:
                raise KernelError(f"{self.name}: {failure.decode()}, with seed {seed}")
            return _machine().traffic()

        return run, [low for low, _ in extents]


kernel = cache(Kernel)
