"""CuPy's own array operations, whose kernels the emulator cannot run.

One mechanism serves every function and method that has a namesake in NumPy, or for a CSR matrix in
SciPy. Real CuPy checks the operands, compiles its kernels and allocates the result. If it launched
none, the operation was a view, a transfer or the like, and is done. Otherwise the namesake computes
the values, on the same memory. An operation that needs a kernel's values on the host, as
``nonzero`` does for the size of its result, is checked up to there.
"""

import ctypes
import operator
import sys
import threading
from functools import partial, update_wrapper
from inspect import isclass

import numpy as np
import scipy.sparse as sp

from trisolve._data.arrays import on_device

from .kernels import KernelError

# CuPy's kernels flush float32 subnormals and NumPy does not, so the emulator would hide what they
# do to a solve. Only these parts of the library, which promise nothing of the kind, may use them.
USERS = "trisolve._refine", "trisolve._solve.algebra"
SPARSE_METHODS = "__matmul__", "diagonal", "toarray"
SPARSE_PROPERTIES = "has_canonical_format", "has_sorted_indices"


class ValuesNeededError(Exception):
    """CuPy can go no further with an operation without the values that a kernel would give."""


class Rehearsal(threading.local):
    """Whether real CuPy is going through an operation on this thread, and has skipped a kernel."""

    active = skipped = False

    def skip_kernel(self, name):
        if not self.active:
            raise KernelError(f"{name} was launched outside any operation that has a stand-in")
        self.skipped = True


def memory_at(address, shape, dtype, strides=None):
    """The emulated device's memory as a NumPy array."""
    shape, dtype = np.atleast_1d(shape).tolist() if shape != () else [], np.dtype(dtype)
    if 0 in shape:
        return np.empty(shape, dtype)
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype)
    if strides is None:
        strides = [dtype.itemsize * int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    whole = np.lib.stride_tricks.as_strided(first.view(f"V{dtype.itemsize}"), shape, strides)
    return whole.view(dtype)


def _seen(value):
    """The same memory, for NumPy and SciPy."""
    if type(value) in (list, tuple):
        return type(value)(map(_seen, value))
    if type(value) is dict:
        return {name: _seen(each) for name, each in value.items()}
    if isinstance(value, sys.modules["cupyx.scipy.sparse"].csr_matrix):
        return sp.csr_matrix(_seen((value.data, value.indices, value.indptr)), value.shape)
    if on_device(value):
        return memory_at(value.data.ptr, value.shape, value.dtype, value.strides)
    return value


def _allocated(values):
    """The result that CuPy would have made for them."""
    if isinstance(values, tuple):
        return tuple(map(_allocated, values))
    if isinstance(values, np.ndarray | np.generic):
        return sys.modules["cupy"].empty(values.shape, values.dtype)
    return values


def _fill(result, values):
    if isinstance(result, tuple | list):
        for pair in zip(result, values, strict=True):
            _fill(*pair)
    elif on_device(result):
        found = np.shape(values), np.result_type(values)
        if found != (result.shape, result.dtype):
            raise KernelError(f"NumPy gives {found}, and CuPy {result.shape, result.dtype}")
        _seen(result)[...] = values


class _Operation:
    """Stands for a function, a ufunc or a method."""

    def __init__(self, rehearsal, real, namesake):
        update_wrapper(self, real, updated=())
        self._parts = rehearsal, real, namesake

    def __get__(self, instance, owner=None):
        return self if instance is None else partial(self, instance)

    def __getattr__(self, name):
        """A ufunc's methods are operations too."""
        rehearsal, real, namesake = self._parts
        found = getattr(real, name)
        is_method = isinstance(namesake, np.ufunc) and callable(getattr(namesake, name, None))
        return _Operation(rehearsal, found, getattr(namesake, name)) if is_method else found

    def __call__(self, /, *arguments, **keywords):
        rehearsal, real, namesake = self._parts
        if rehearsal.active:
            return real(*arguments, **keywords)
        rehearsal.active, finished = True, True
        try:
            result = real(*arguments, **keywords)
            if not rehearsal.skipped:
                return result
        except ValuesNeededError:
            finished = False
        finally:
            rehearsal.active = rehearsal.skipped = False
        caller = sys._getframe(1).f_globals["__name__"]
        if caller.startswith("trisolve") and not caller.startswith(USERS):
            raise KernelError(f"{caller} uses one of CuPy's own kernels")
        with np.errstate(all="ignore"):
            values = namesake(*_seen(arguments), **_seen(keywords))
        _fill(result := result if finished else _allocated(values), values)
        return result


def _is_operator(name):
    """Such as ``__add__`` and ``__radd__``."""
    return any(own in vars(operator) for own in (name, name.replace("__r", "__", 1)))


def _copy(source, out):
    """What CuPy's cuBLAS wrappers convert their results with. NumPy has no namesake."""
    np.copyto(out, source, casting="unsafe")
    return out


def _packing_first(get):
    """``get`` would pack an array by a kernel that no method leads to."""

    def packed_get(array, stream=None, order="C", out=None, blocking=True):
        is_packed = getattr(
            array.flags, {"C": "c_contiguous", "F": "f_contiguous"}.get(order, "forc")
        )
        return get(array if is_packed else array.copy(order), stream, order, out, blocking)

    return packed_get


def supply(cupy, rehearsal):
    from cupyx.scipy.sparse import csr_matrix

    # CUB and Thrust are linked to a CUDA runtime of their own.
    cupy._core.set_routine_accelerators([])
    cupy._core.set_reduction_accelerators([])
    for name in "sort", "argsort", "lexsort":
        setattr(cupy.cuda.thrust, name, lambda *_: rehearsal.skip_kernel("a sort"))

    def replace(owner, model, names):
        for name in names:
            real, namesake = getattr(owner, name), getattr(model, name, None)
            if callable(real) and callable(namesake) and not isclass(real):
                setattr(owner, name, _Operation(rehearsal, real, namesake))

    # `empty` launches nothing, and a benchmark times it.
    for owner, model in (cupy, np), (cupy.linalg, np.linalg), (cupy.ndarray, np.ndarray):
        names = {*dir(owner)} & {*dir(model)} - {"empty"}
        replace(owner, model, [name for name in names if name[0] != "_" or _is_operator(name)])
    cupy._core.elementwise_copy = _Operation(rehearsal, cupy._core.elementwise_copy, _copy)
    cupy.ndarray.get = _packing_first(cupy.ndarray.get)
    replace(csr_matrix, sp.csr_matrix, SPARSE_METHODS)
    for name in SPARSE_PROPERTIES:
        real = getattr(csr_matrix, name)
        getter = _Operation(rehearsal, real.fget, operator.attrgetter(name))
        setattr(csr_matrix, name, real.getter(getter))
