"""cuSPARSE's SpSV and SpSM with the analysis reused, through ctypes: CuPy does not bind SpSV."""

import ctypes
from ctypes import byref, c_double, c_int, c_int64, c_size_t, c_void_p
from functools import cache

import numpy as np

NON_TRANSPOSE, DEFAULT_ALGORITHM, REAL_64, INDEX_32, BASE_ZERO = 0, 0, 1, 2, 0
FILL_MODE, DIAG_TYPE, NON_UNIT = 0, 1, 0
COLUMN_MAJOR, ROW_MAJOR = 1, 2
EVERY_VALUE = 0


@cache
def library():
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cusparse").abs_path)


def _call(name, *arguments):
    if status := getattr(library(), f"cusparse{name}")(*arguments):
        raise RuntimeError(f"cusparse{name} returned {status}")


def _made(name, *arguments):
    _call(name, byref(result := c_void_p()), *arguments)
    return result


def _pointer(array):
    return c_void_p(array.data.ptr)


def _dense(array):
    sizes, tail = [*map(c_int64, array.shape)], (_pointer(array), REAL_64)
    if array.ndim == 1:
        return _made("CreateDnVec", *sizes, *tail)
    step, order = (sizes[1], ROW_MAJOR) if array.flags.c_contiguous else (sizes[0], COLUMN_MAJOR)
    return _made("CreateDnMat", *sizes, step, *tail, order)


@cache
def _handle():
    return _made("Create")  # It works on the default stream, as the benchmark does.


class Solver:
    """For CuPy CSR of float64 with 32-bit indices and one b; the output is allocated once.

    Some versions need it zeroed before each solve, which ``zeroing`` turns on.
    """

    zeroing = False

    def __init__(self, matrix, lower, b):
        import cupy

        self._kind, n = "SpSV" if b.ndim == 1 else "SpSM", c_int64(len(b))
        self._kept, self._x = (matrix, b), cupy.empty_like(b)
        self._x.data.memset(0, self._x.nbytes)
        arrays = map(_pointer, (matrix.indptr, matrix.indices, matrix.data))
        kinds = INDEX_32, INDEX_32, BASE_ZERO, REAL_64
        sparse = _made("CreateCsr", n, n, c_int64(matrix.data.size), *arrays, *kinds)
        for attribute, value in (FILL_MODE, not lower), (DIAG_TYPE, NON_UNIT):
            _call("SpMatSetAttribute", sparse, attribute, byref(c_int(value)), c_size_t(4))
        self._arguments = (
            *(_handle(), *[NON_TRANSPOSE] * b.ndim, byref(c_double(1))),
            *(sparse, _dense(b), _dense(self._x), REAL_64, DEFAULT_ALGORITHM),
            _made(f"{self._kind}_createDescr"),
        )
        _call(f"{self._kind}_bufferSize", *self._arguments, byref(size := c_size_t()))
        self._buffer = cupy.empty(size.value, np.uint8)
        _call(f"{self._kind}_analysis", *self._arguments, _pointer(self._buffer))

    def with_values(self, values):
        """Take new values into the analysis, and solve."""
        _call("SpSV_updateMatrix", _handle(), self._arguments[-1], _pointer(values), EVERY_VALUE)
        return self()

    def __call__(self):
        if self.zeroing:
            self._x.data.memset_async(0, self._x.nbytes)
        _call(f"{self._kind}_solve", *self._arguments)
        return self._x
