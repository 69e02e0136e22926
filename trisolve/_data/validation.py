"""Validation: whatever a user passes becomes a clean array here, or an error.

SciPy's and CuPy's conversions follow index arrays without checking them, so the checks come first.
Nothing here writes to the user's arrays or to the flags that their matrix caches.
"""

from collections.abc import Callable, MutableSequence, Sequence
from functools import cache
from itertools import chain
from numbers import Number
from typing import Any, TypeGuard

import numpy as np
import scipy.sparse as sp

from .._types import Array, ArrayLike, DType, HostArray, Matrix, SparseMatrix
from ..kernels.cpu.listings import is_canonical
from .arrays import is_device_sparse, on_device, packed, to_host
from .foreign import RawMatrix, foreign_matrix, is_foreign_sparse, readable
from .formats import FLOAT32, numeric, own_format, promote
from .indexing import groups_of, starts_in

MAX_ROWS = 2**30  # Plans hold a row's length in 30 bits. Offsets into entries and b are 64-bit.
INDEX_ARRAYS = {"csr": ("indptr", "indices"), "csc": ("indptr", "indices"), "coo": ("row", "col")}
_NESTED = MutableSequence, tuple
_Move = Callable[[Array], Array]  # Brings an index array to the memory in which it is checked.


def is_sparse(A: object) -> TypeGuard[SparseMatrix]:
    return sp.issparse(A) or is_device_sparse(A) or isinstance(A, RawMatrix)


def _masks_an_item(items: Sequence[Any]) -> bool:
    """Whether a nested sequence has a masked entry, even in what an ``__array__`` returns."""
    kinds = set(map(type, items))
    if all(issubclass(kind, Number | np.generic | str | bytes) for kind in kinds):
        return False
    if kinds <= {list, tuple}:
        return _masks_an_item([*chain.from_iterable(items)])
    return any(
        _masks_an_item(item) if isinstance(item, _NESTED) else np.ma.is_masked(np.asanyarray(item))
        for item in items
    )


def _dense(given: ArrayLike, name: str) -> HostArray:
    """A NumPy array, perhaps of a subclass, for anything dense that has no masked entries."""
    given = readable(given, name)
    array = np.asanyarray(given)
    if np.ma.is_masked(given) or np.ma.is_masked(array):
        raise ValueError(
            f"{name} has masked entries; choose values for them, as with "
            f"numpy.ma.filled(numpy.asanyarray({name}), 0)"
        )
    if isinstance(given, _NESTED) and _masks_an_item(given):
        raise ValueError(f"{name} has masked entries in its items; put numbers in their place")
    if array.dtype == object and array.ndim == 0:
        raise TypeError(
            f"{name} has type {type(given).__name__}, whose entries cannot be read; "
            "pass a sparse or dense array"
        )
    return array


def check_shape(shape: tuple[int, ...], name: str = "A") -> None:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"{name} has shape {shape}; pass a square 2-D matrix")
    if shape[0] > MAX_ROWS:
        raise ValueError(
            f"{name} has {shape[0]} rows and the limit is {MAX_ROWS}; solve it in blocks"
        )


def as_matrix(A: ArrayLike, name: str = "A") -> Matrix:
    """A sparse or dense square matrix of a supported dtype and size. CuPy's stays where it was."""
    matrix: Any = A
    if not (is_sparse(A) or on_device(A)):
        if is_foreign_sparse(A):
            check_shape(tuple(matrix.shape), name)
            matrix = foreign_matrix(A, name)
        else:
            matrix = np.asarray(_dense(A, name))
    check_shape(matrix.shape, name)
    numeric(matrix.dtype, name)
    return matrix


def too_large(shape: tuple[int, ...]) -> MemoryError:
    return MemoryError(
        f"there is too little memory for a solve on dense arrays of shape {shape}; pass fewer "
        "columns at a time, or keep a sparse b and its x sparse with TriangularSolver.solve_sparse"
    )


def as_dense(b: ArrayLike, name: str = "b") -> HostArray:
    """Anything but a dense CuPy array as a NumPy array, perhaps of a subclass."""
    if is_device_sparse(b):
        raise TypeError(f"{name} is a sparse CuPy matrix; pass {name}.toarray()")
    if is_sparse(b):
        try:
            dense = summed_columns(b, name, "csr").toarray()
            return dense.astype(b.dtype, copy=False).reshape(b.shape)
        except MemoryError as error:
            raise too_large(b.shape) from error
    return _dense(b, name)


def _permutation_fault(order: HostArray, n: int) -> str | None:
    if order.shape != (n,):
        return f"its shape is {order.shape}"
    if order.dtype.kind not in "iuf":
        return f"its dtype is {order.dtype}"
    if (wrong := ~((order >= 0) & (order < n)) | (order != np.floor(order))).any():
        return f"it holds {order[wrong.argmax()]}"
    missing = first_missing(order.astype(np.int32))
    return f"it lacks {missing}" if missing < n else None


def as_permutation(
    order: ArrayLike, n: int, name: str, remedy: str = "factorise the matrix again"
) -> HostArray:
    """A copy of a permutation of range(n), as int32."""
    order = np.asarray(_dense(to_host(order), name))
    if fault := _permutation_fault(order, n):
        raise ValueError(f"{name} is not a permutation of 0 to {n - 1}: {fault}; {remedy}")
    return order.astype(np.int32)


def _broken(name: str, fault: str) -> ValueError:
    return ValueError(f"{name} is not a valid sparse matrix: {fault}; rebuild it from its entries")


def _index_array(array: Array, label: str, name: str, move: _Move = to_host) -> Array:
    array = array if on_device(array) else np.asarray(array)
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise _broken(name, f"{label} is {array.ndim}-D {array.dtype}, not 1-D integers")
    return move(array)


def _check_range(array: Array, stop: int, label: str, name: str) -> None:
    unsigned = array.view(array.dtype.str.replace("i", "u"))  # A negative index is then too large.
    if array.size and int(unsigned.max()) >= min(stop, np.iinfo(array.dtype).max + 1):
        array = to_host(array)
        at = np.flatnonzero((array < 0) | (array >= stop))[0]
        raise _broken(name, f"{label}[{at}] is {array[at]}, outside 0 to {stop - 1}")


def _check_length(array: Array, label: str, data: HostArray, ndim: int, name: str) -> None:
    if data.ndim != ndim or len(data) != len(array):
        raise _broken(name, f"{label} has {len(array)} entries and data has shape {data.shape}")


def _compressed(A: SparseMatrix, data: HostArray, name: str, move: _Move) -> tuple[Array, Array]:
    """The checked ``indptr``, and the indices that it uses."""
    keys = "indptr", "indices"
    indptr, indices = (_index_array(getattr(A, key), key, name, move) for key in keys)
    _check_length(indices, "indices", data, 3 if A.format == "bsr" else 1, name)
    block, (rows, columns) = data.shape[1:] or (1, 1), (1, *A.shape)[-2:]  # A vector is one row.
    if 0 in block or rows % block[0] or columns % block[1]:
        raise _broken(name, f"blocks of shape {block} do not tile shape {A.shape}")
    major, minor = rows // block[0], columns // block[1]
    if A.format == "csc":
        major, minor = minor, major
    if len(indptr) != major + 1:
        raise _broken(name, f"indptr has {len(indptr)} entries, not {major + 1}")
    if int(indptr[0]) != 0:
        raise _broken(name, f"indptr starts at {indptr[0]}, not 0")
    if (falls := indptr[1:] < indptr[:-1]).any():
        raise _broken(name, f"indptr falls after position {falls.argmax()}")
    if (used := int(indptr[-1])) > len(indices):
        raise _broken(name, f"indptr ends at {used}, past the {len(indices)} stored entries")
    _check_range(indices[:used], minor, "indices", name)
    return indptr, indices[:used]


def _from_compressed(A: SparseMatrix, data: HostArray, name: str) -> sp.sparray:
    indptr, indices = _compressed(A, data, name, to_host)
    return getattr(sp, f"{A.format}_array")((data[: len(indices)], indices, indptr), shape=A.shape)


def _coordinates(A: SparseMatrix, data: HostArray, name: str, move: _Move) -> tuple[Array, ...]:
    listed = {"row": A.row, "col": A.col} if len(A.shape) == 2 else {}
    listed = listed or {f"coords[{axis}]": array for axis, array in enumerate(A.coords)}
    for (label, array), stop in zip(listed.items(), A.shape, strict=True):
        listed[label] = array = _index_array(array, label, name, move)
        _check_length(array, label, data, 1, name)
        _check_range(array, stop, label, name)
    return tuple(listed.values())


def _from_coordinates(A: SparseMatrix, data: HostArray, name: str) -> sp.coo_array:
    return sp.coo_array((data, _coordinates(A, data, name, to_host)), shape=A.shape)


def _from_diagonals(A: SparseMatrix, data: HostArray, name: str) -> sp.dia_array:
    offsets = _index_array(A.offsets, "offsets", name)
    _check_length(offsets, "offsets", data, 2, name)
    return sp.dia_array((data, offsets), shape=A.shape)


@cache
def working_dtype(dtype: DType) -> DType:
    """A dtype that SciPy computes in and that holds this one's values."""
    return dtype if dtype.kind == "c" else promote(own_format(dtype), FLOAT32)


def _rebuilt(A: SparseMatrix, name: str, dtype: DType) -> sp.sparray:
    """Any sparse matrix as a SciPy array of this dtype, whose indices can be followed."""
    if A.format == "lil" and [*map(len, A.rows)] != [*map(len, A.data)]:
        raise _broken(name, "its lists of columns and of values differ in length")
    if A.format in ("lil", "dok"):
        A = A.tocsr() if A.format == "lil" else A.tocoo()
    rebuild = {"coo": _from_coordinates, "dia": _from_diagonals}.get(A.format, _from_compressed)
    return rebuild(A, np.asarray(_dense(to_host(A.data), f"{name}.data"), dtype), name)


def index_arrays(matrix: sp.csr_array) -> tuple[HostArray, HostArray]:
    """Those of CSR, ready for a kernel."""
    return packed(matrix.indptr, matrix.indptr.dtype), packed(matrix.indices, matrix.indices.dtype)


def _summed(A: Matrix, name: str, dtype: DType, form: str) -> sp.sparray:
    safe = _rebuilt(A, name, dtype) if is_sparse(A) else to_host(A).astype(dtype, copy=False)
    columns: Any = safe if safe.ndim == 2 else safe.reshape(-1, 1)  # It follows the indices.
    if not is_sparse(A):
        columns = sp.csr_array(columns)
    elif (columns.format, form) == ("coo", "csr"):
        indptr = starts_in(columns.row, columns.shape[0])
        if indptr is not None:
            columns = sp.csr_array((columns.data, columns.col, indptr), shape=columns.shape)
    result = columns.asformat(form)
    result.has_canonical_format = is_canonical(*index_arrays(result))
    if not result.has_canonical_format:
        result = result.copy()
        result.sum_duplicates()
    return result


def canonical(A: Matrix, name: str = "A") -> sp.csr_array:
    """A as sorted CSR without duplicates. It may share A's arrays: never write to it.

    Integers become float64 and 16-bit values float32, before duplicates are summed.
    """
    return _summed(A, name, working_dtype(numeric(A.dtype, name)), "csr")


def summed_columns(b: Matrix, name: str, form: str) -> sp.sparray:
    """Right-hand sides as ``canonical`` has a matrix, but in CSR or CSC and with integers kept.

    An array that has not two axes becomes one column. In float64, the largest integers would round
    to a number that their dtype does not hold.
    """
    dtype = numeric(b.dtype, name)
    dtype = dtype if dtype.kind in "biu" else working_dtype(dtype)
    return _summed(b, name, dtype, form)


def positions(A: SparseMatrix, name: str = "A", move: _Move = to_host) -> tuple[Array, Array]:
    """The row and column of each value of CSR, CSC or COO, in new arrays. No value is read."""
    data = np.broadcast_to(False, np.shape(A.data))
    if A.format == "coo":
        rows, columns = _coordinates(A, data, name, move)
        return rows.astype(np.int32), columns.astype(np.int32)
    indptr, indices = _compressed(A, data, name, move)
    major, minor = groups_of(indptr.astype(np.int64), len(indices)), indices.astype(np.int32)
    return (major, minor) if A.format == "csr" else (minor, major)


def has_few_entries(A: Matrix) -> bool:
    """Whether A lists its entries, and they are too few to touch every row or column."""
    if not (is_sparse(A) and A.format in ("coo", "dok")):
        return False
    return 2 * (len(A) if A.format == "dok" else A.data.size) < A.shape[0]


def few_entries(A: Matrix, name: str = "A") -> sp.coo_array | None:
    """The nonzeros as COO, if A ``has_few_entries``; else None.

    Such a matrix is singular, and as CSR it could take far more memory than it does now.
    """
    if not has_few_entries(A):
        return None
    entries = _rebuilt(A, name, working_dtype(numeric(A.dtype, name))).copy()
    entries.sum_duplicates()
    entries.eliminate_zeros()
    return entries


def first_missing(indices: HostArray) -> int:
    """The first of 0, 1, 2, ... that is not among the indices."""
    seen = np.zeros(len(indices) + 1, bool)
    seen[indices[indices < len(seen)]] = True
    return int(seen.argmin())
