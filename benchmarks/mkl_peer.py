"""MKL's inspector-executor triangular solve, through ctypes on PyPI's ``mkl``."""

import ctypes
import os
from ctypes import byref, c_double, c_int, c_void_p
from functools import cache
from importlib.metadata import files

import numpy as np

NON_TRANSPOSE, TRIANGULAR, NON_UNIT = 10, 23, 50
LOWER, UPPER = 40, 41
ROW_MAJOR, COLUMN_MAJOR = 101, 102
EXPECTED_CALLS = 100_000


class Description(ctypes.Structure):
    _fields_ = (("type", c_int), ("mode", c_int), ("diag", c_int))


@cache
def library():
    # By default MKL's idle threads spin for 200 ms, on the cores of whoever is timed next.
    os.environ.setdefault("KMP_BLOCKTIME", "1")
    path = next(file for file in files("mkl") if file.name.startswith("libmkl_rt.so"))
    return ctypes.CDLL(str(path.locate()))


def _call(name, *arguments):
    arguments = (c_void_p(a.ctypes.data) if isinstance(a, np.ndarray) else a for a in arguments)
    if status := getattr(library(), f"mkl_sparse_{name}")(*arguments):
        raise RuntimeError(f"mkl_sparse_{name} returned {status}")


class Solver:
    """For one b, with its output allocated and its arguments packed."""

    def __init__(self, matrix, lower, b, threads, is_optimised=True):
        n, self._threads, self._handle = len(b), threads, c_void_p()
        self._kept, self._x = (matrix, b), np.empty_like(b)
        library().MKL_Set_Num_Threads(threads)
        arrays = matrix.indptr, matrix.indptr[1:], matrix.indices, matrix.data
        _call("d_create_csr", byref(self._handle), 0, n, n, *arrays)
        shape = Description(TRIANGULAR, LOWER if lower else UPPER, NON_UNIT)
        source, target = c_void_p(b.ctypes.data), c_void_p(self._x.ctypes.data)
        common = NON_TRANSPOSE, c_double(1), self._handle, shape
        if b.ndim == 1:
            hint = "set_sv_hint", self._handle, NON_TRANSPOSE, shape
            self._solve, self._arguments = library().mkl_sparse_d_trsv, (*common, source, target)
        else:
            k = b.shape[1]
            layout, step = (ROW_MAJOR, k) if b.flags.c_contiguous else (COLUMN_MAJOR, n)
            hint = "set_sm_hint", self._handle, NON_TRANSPOSE, shape, layout, k
            self._solve = library().mkl_sparse_d_trsm
            self._arguments = *common, layout, source, k, step, target, step
        if is_optimised:
            _call(*hint, EXPECTED_CALLS)
            _call("optimize", self._handle)

    def __call__(self):
        library().MKL_Set_Num_Threads(self._threads)
        if status := self._solve(*self._arguments):
            raise RuntimeError(f"MKL's solve returned {status}")
        return self._x

    def __del__(self):
        _call("destroy", self._handle)
