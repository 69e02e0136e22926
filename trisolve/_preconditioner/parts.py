"""The small parts of a given factorisation: its permutations, its scaling and its D.

Each becomes clean arrays on the host, or an error.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from .._data.arrays import to_host
from .._data.formats import numeric
from .._data.sparsity import entry_at, rows_of
from .._data.validation import as_matrix, as_permutation, canonical, is_sparse, working_dtype
from .._data.vectors import as_array
from .._factor.frame import Sides
from .._types import ArrayLike, HostArray


def shape_of(given: Any) -> tuple[int, ...]:
    """The shape of any library's array, or of nested lists, without moving it."""
    return tuple(given.shape if hasattr(given, "shape") else np.shape(given))


def _is_pair(given: Any, n: int) -> bool:
    """Whether it has an item for each side. For n = 2, a list of two lists is a matrix."""
    if not isinstance(given, tuple if n == 2 else tuple | list) or len(given) != 2:
        return False
    return all(side is None or shape_of(side) for side in given)


def _sides(
    given: Any, name: str, n: int, read: Callable[[Any, str, int], HostArray], default: HostArray
) -> Sides:
    """One array serves both sides, and in a pair None stands for the default."""
    if not _is_pair(given, n):
        return (both := read(given, name, n)), both
    rows, columns = (
        default if side is None else read(side, f"{name}[{at}]", n) for at, side in enumerate(given)
    )
    return rows, columns


def _order(order: ArrayLike, name: str, n: int) -> HostArray:
    if (shape := shape_of(order)) == (n, n) or is_sparse(order):
        raise ValueError(
            f"{name} is a matrix of shape {shape}; pass an array of indices, or a tuple (rows, "
            "columns) of them. For the factors of P @ A @ Q they are P @ numpy.arange(n) and "
            "Q.T @ numpy.arange(n)"
        )
    remedy = (
        "pass the array for which the factors are those of A[perm][:, perm], "
        "or a tuple (rows, columns)"
    )
    return as_permutation(order, n, name, remedy)


def as_orders(perm: ArrayLike | None, n: int) -> Sides | None:
    """The rows and the columns, from the argument ``perm``."""
    return None if perm is None else _sides(perm, "perm", n, _order, np.arange(n, dtype=np.int32))


def as_scale(given: ArrayLike, name: str, n: int) -> HostArray:
    """A copy of one side's scaling, as float64."""
    remedy = (
        f"pass {n} real numbers r, finite and nonzero, for the factors of diag(r) A diag(r), "
        "or a tuple (r, c) of such vectors; of a diagonal matrix, its .diagonal()"
    )
    if (shape := shape_of(given)) != (n,):
        raise ValueError(f"{name} has shape {shape}; {remedy}")
    scales = to_host(as_array(given, name))
    if (wrong := (scales == 0) | ~np.isfinite(scales) | (scales.imag != 0)).any():
        raise ValueError(f"entry {wrong.argmax()} of {name} is {scales[wrong.argmax()]}; {remedy}")
    return scales.real.astype(np.float64)


def as_scales(equilibration: ArrayLike | None, n: int) -> Sides | None:
    """``Frame.scales``, from the argument ``equilibration``."""
    if equilibration is None:
        return None
    return _sides(equilibration, "equilibration", n, as_scale, np.ones(n))


def _diagonal_of(D: ArrayLike) -> HostArray:
    matrix = canonical(as_matrix(D, "D"), "D")
    if (off := (matrix.indices != rows_of(matrix)) & (matrix.data != 0)).any():
        raise LinAlgError(
            f"D is not diagonal: entry {entry_at(matrix, off.argmax())} is "
            f"{matrix.data[off.argmax()]}. Pivots of two rows cannot be taken; "
            "use from_superlu(splu(A))"
        )
    return matrix.diagonal()


def as_diagonal(D: ArrayLike, n: int) -> HostArray:
    """The argument ``D`` as a vector, in float32 or wider. Never write to it."""
    if (shape := shape_of(D)) not in ((n,), (n, n)):
        raise ValueError(
            f"D has shape {shape} and L has {n} rows; pass a vector of shape ({n},), "
            "or a diagonal matrix"
        )
    diagonal = _diagonal_of(D) if len(shape) == 2 else to_host(as_array(D, "D"))
    if (zeros := diagonal == 0).any():
        raise LinAlgError(
            f"D is singular: its entry {zeros.argmax()} is zero. Factorise "
            "A + s * scipy.sparse.eye_array(n), for a small s > 0"
        )
    return diagonal.astype(working_dtype(numeric(diagonal.dtype, "D")), copy=False)
