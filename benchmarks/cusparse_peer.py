"""cuSPARSE's solves and incomplete factorisations, through ctypes: CuPy does not bind SpSV."""

import ctypes
from ctypes import byref, c_double, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace

import numpy as np

NON_TRANSPOSE, DEFAULT_ALGORITHM, REAL_64, INDEX_32, BASE_ZERO = 0, 0, 1, 2, 0
FILL_MODE, DIAG_TYPE = 0, 1
USE_LEVELS = 1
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
    """SpSV or SpSM with the analysis reused, for CuPy CSR of float64 with 32-bit indices.

    It reads one triangle of the matrix. A call solves for the first b, or for another vector, into
    a new array. Some versions need that zeroed, which ``zeroing`` turns on.
    """

    zeroing = False

    def __init__(self, matrix, lower, b, unit=False, transpose=False):
        import cupy

        self._kind, n = "SpSV" if b.ndim == 1 else "SpSM", c_int64(len(b))
        self._matrix, self._b, self._new = matrix, b, cupy.empty_like
        self._vectors = _dense(b), _dense(x := self._new(b))
        self._repoint = "DnVecSetValues" if b.ndim == 1 else "DnMatSetValues"
        arrays = map(_pointer, (matrix.indptr, matrix.indices, matrix.data))
        kinds = INDEX_32, INDEX_32, BASE_ZERO, REAL_64
        sparse = _made("CreateCsr", n, n, c_int64(matrix.data.size), *arrays, *kinds)
        for attribute, value in (FILL_MODE, not lower), (DIAG_TYPE, unit):
            _call("SpMatSetAttribute", sparse, attribute, byref(c_int(value)), c_size_t(4))
        self._arguments = (
            *(_handle(), int(transpose), *[NON_TRANSPOSE] * (b.ndim - 1), byref(c_double(1))),
            *(sparse, *self._vectors, REAL_64, DEFAULT_ALGORITHM),
            _made(f"{self._kind}_createDescr"),
        )
        _call(f"{self._kind}_bufferSize", *self._arguments, byref(size := c_size_t()))
        self._buffer, self._x = cupy.empty(size.value, np.uint8), x
        _call(f"{self._kind}_analysis", *self._arguments, _pointer(self._buffer))

    def update(self, values):
        """Take new values into the analysis."""
        _call("SpSV_updateMatrix", _handle(), self._arguments[-1], _pointer(values), EVERY_VALUE)

    def __call__(self, b=None):
        x = self._new(self._b)
        if self.zeroing:
            x.data.memset_async(0, x.nbytes)
        if b is not None:
            _call(self._repoint, self._vectors[0], _pointer(b))
        _call(self._repoint, self._vectors[1], _pointer(x))
        _call(f"{self._kind}_solve", *self._arguments)
        return x


class Preconditioner:
    """IC(0) by csric02, or ILU(0) by csrilu02, on a copy of A's values; applied by two SpSV."""

    def __init__(self, A, cholesky, zeroing=False):
        import cupy

        self.shape, self.dtype, self._name = A.shape, A.dtype, "csric02" if cholesky else "csrilu02"
        factors = SimpleNamespace(indptr=A.indptr, indices=A.indices, data=A.data.copy())
        self._values, self._info = factors.data, _made(f"Create{self._name.title()}Info")
        arrays = map(_pointer, (factors.data, factors.indptr, factors.indices))
        common = _handle(), A.shape[0], A.nnz, _made("CreateMatDescr"), *arrays, self._info
        _call(f"D{self._name}_bufferSize", *common, byref(size := c_int()))
        self._buffer, b = cupy.empty(size.value, np.uint8), cupy.empty(A.shape[0])
        self._arguments = *common, USE_LEVELS, _pointer(self._buffer)
        _call(f"D{self._name}_analysis", *self._arguments)
        self._factorise()
        self._solvers = (
            Solver(factors, True, b, unit=not cholesky),
            Solver(factors, cholesky, b, transpose=cholesky),
        )
        for solver in self._solvers:
            solver.zeroing = zeroing

    def _factorise(self):
        _call(f"D{self._name}", *self._arguments)
        _call(f"X{self._name}_zeroPivot", _handle(), self._info, byref(c_int()))

    def with_values(self, A):
        """In place, with all three analyses reused."""
        self._values[...] = A.data
        self._factorise()
        for solver in self._solvers:
            solver.update(self._values)
        return self

    def matvec(self, r):
        return self._solvers[1](self._solvers[0](r))
