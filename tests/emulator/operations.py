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
# do to a solve. Only the sums and multiples of operators, which promise nothing of the kind, may
# use them on anything narrower than double precision. A solve itself may use none.
FLUSHING = "trisolve._solve.algebra"
SOLVING = "trisolve._backends.passes", "trisolve._solve.stages", "trisolve._solve.operator"
INDEXING = np.ndarray.__getitem__, np.ndarray.__setitem__
SPARSE_METHODS = "__matmul__", "diagonal", "toarray"
SPARSE_PROPERTIES = "has_canonical_format", "has_sorted_indices"
_LOWEST = 4096
_MEMORY = np.frombuffer((ctypes.c_char * 2**56).from_address(_LOWEST), np.uint8)  # All addresses.


class ValuesNeededError(Exception):
    """CuPy can go no further with an operation without the values that a kernel would give."""


class Rehearsal(threading.local):
    """Whether real CuPy is going through an operation on this thread, and has skipped a kernel."""

    active = skipped = scanning = False

    def __init__(self, device):
        self.device = device

    def log_scan(self):
        """A prefix sum counts as CUB does it, by default on a GPU: a copy and two kernels.

        What CuPy falls back to here has more kernels for a longer array.
        """
        for _ in range(3):
            self.device.enqueue("cupy", sys.modules["cupy"].cuda.get_current_stream().ptr, list)

    def skip_kernel(self, name):
        if not self.active:
            raise KernelError(f"{name} was launched outside any operation that has a stand-in")
        self.skipped = True


def memory_at(address, shape, dtype, strides=None):
    """The emulated device's memory as a NumPy array."""
    return np.ndarray(shape, dtype, _MEMORY, max(address - _LOWEST, 0), strides)


def seen(value):
    """The same memory, for NumPy and SciPy."""
    if type(value) in (list, tuple):
        return type(value)(map(seen, value))
    if type(value) is dict:
        return {name: seen(each) for name, each in value.items()}
    if isinstance(value, sys.modules["cupyx.scipy.sparse"].csr_matrix):
        return sp.csr_matrix(seen((value.data, value.indices, value.indptr)), value.shape)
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


def _arrays(value):
    """The CuPy arrays among an operation's arguments."""
    if type(value) in (list, tuple, dict):
        for each in value.values() if type(value) is dict else value:
            yield from _arrays(each)
    elif on_device(value):
        yield value


def bytes_of(arguments):
    """Those of the CuPy arrays among them. An array that is passed twice counts once."""
    return sum({(own.data.ptr, own.nbytes): own.nbytes for own in _arrays(arguments)}.values())


def _refuse_flushing(caller, arrays):
    narrow = any(a.dtype.kind in "fcV" and a.dtype.char not in "dD" for a in arrays)
    if caller.startswith(SOLVING) or (
        narrow and caller.startswith("trisolve") and caller != FLUSHING
    ):
        raise KernelError(f"{caller} uses one of CuPy's own kernels, in a solve or a narrow format")


def _fill(result, values):
    if isinstance(result, tuple | list):
        for pair in zip(result, values, strict=True):
            _fill(*pair)
    elif on_device(result):
        found = np.shape(values), np.result_type(values)
        if found != (result.shape, result.dtype):
            raise KernelError(f"NumPy gives {found}, and CuPy {result.shape, result.dtype}")
        seen(result)[...] = values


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
        rehearsal.scanning = namesake in (np.cumsum, np.ndarray.cumsum)
        try:
            result = real(*arguments, **keywords)
            if not rehearsal.skipped:
                return result
        except ValuesNeededError:
            finished = False
        finally:
            if rehearsal.scanning and rehearsal.skipped:
                rehearsal.log_scan()
            rehearsal.active = rehearsal.skipped = rehearsal.scanning = False
        if (device := rehearsal.device).is_replaying:
            return result if finished else _allocated(device.tape.popleft())
        arrays = [*_arrays([arguments, keywords, result if finished else None])]
        _refuse_flushing(caller := sys._getframe(1).f_globals.get("__name__", ""), arrays)
        is_masked = namesake in INDEXING and any(a.dtype == bool for a in _arrays(arguments[1]))
        if is_masked and caller.startswith("trisolve"):
            raise KernelError("CuPy counts a mask in an int, so use trisolve's `selected`")
        if namesake in (np.maximum.at, np.minimum.at) and arguments[0].dtype.kind == "f":
            raise KernelError("CuPy's atomic maximum and minimum compute in float32")
        compute = np.errstate(all="ignore")(partial(namesake, *seen(arguments), **seen(keywords)))
        if (stream := sys.modules["cupy"].cuda.get_current_stream().ptr) in device.capturing:
            work = partial(_repeat, compute, seen(result))
            device.enqueue("cupy", stream, work, [array.data.ptr for array in arrays])
            return result
        values = compute()
        if not finished and device.tape is not None:
            device.tape.append(values)
        _fill(result := result if finished else _allocated(values), values)
        device.traffic += bytes_of([arguments, keywords]) + bytes_of(result)
        device.traffic += arguments[0].nbytes if namesake is np.ndarray.sort else 0  # In place.
        return result


def _repeat(compute, result):
    values = compute()
    if isinstance(result, np.ndarray):
        result[...] = values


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

    def sort(index_size, dtype, *arguments):
        """Thrust takes a second copy of the keys and of their indices from CuPy's pool."""
        shape = arguments[-1] if isinstance(arguments[-1], list | tuple) else arguments[-1:]
        cupy.cuda.alloc(int(np.prod(shape)) * (np.dtype(dtype).itemsize + index_size))
        rehearsal.skip_kernel("a sort")
        rehearsal.device.enqueue("sort", cupy.cuda.get_current_stream().ptr, lambda: None)

    # CUB and Thrust are linked to a CUDA runtime of their own.
    cupy._core.set_routine_accelerators([])
    cupy._core.set_reduction_accelerators([])
    for name in "sort", "argsort", "lexsort":
        setattr(cupy.cuda.thrust, name, partial(sort, 8 * (name != "sort")))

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
