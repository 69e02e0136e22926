"""The six operations that a framework sees, on NumPy or CuPy arrays. Each fills ``out``.

Operands have out's dtype and batch shape, and lie where it does, in any layout. Values have shape
(..., nnz) and vectors (..., n, k), or (n,) with no batch. ``out`` is row-major. With ``transpose``,
A stands for its transpose.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from .._backends.base import Backend
from .._backends.choose import backend_at
from .._data.arrays import device_of
from .._data.formats import as_dtype
from .._solve.entries import Diagonal
from .._solve.operator import Inverse, copy_into
from .._solve.pattern import Pattern
from .._types import Array, DType
from .systems import System

Owner: TypeAlias = Pattern | Diagonal | Inverse | System  # What an operation belongs to.


def _block(vectors: Array) -> Array:
    return vectors[:, None] if vectors.ndim == 1 else vectors


def _solve(
    P: Pattern | System,
    backend: Backend,
    transpose: bool,
    values: Array,
    b: Array,
    out: Array,
    *,
    precision: DType | None = None,
) -> None:
    """A^-1 b."""
    if isinstance(P, System):
        P.solve_for_derivative(backend, transpose, values, b, out)
    else:
        P._apply(device_of(out), values, b, (transpose, False), out, precision)


def _multiply(
    P: Pattern | Diagonal | System,
    backend: Backend,
    transpose: bool,
    values: Array,
    x: Array,
    out: Array,
    *,
    ones: bool,
) -> None:
    """-A x, with or without the ones of a unit diagonal. Without, it is linear in the values."""
    backend.multiply(P._entries.groups(backend, transpose, ones), values, _block(x), _block(out))


def _sample(
    P: Pattern | Diagonal | System,
    backend: Backend,
    transpose: bool,
    y: Array,
    x: Array,
    out: Array,
) -> None:
    """-y x^T at A's entries alone, and zero for each value that a solve ignores."""
    positions = P._entries.positions(backend)[:: -1 if transpose else 1]
    backend.sample(positions, _block(y), _block(x), out)


def _apply(M: Inverse, backend: Backend, transpose: bool, b: Array, out: Array) -> None:
    """M b, with no batch."""
    trans = "T" if transpose else "N"
    if M._result_dtype(b.dtype) == out.dtype:
        M.solve(b, trans, out=out)
    else:
        copy_into(out, M.solve(b, trans))


OPERATIONS: dict[str, Callable[..., None]] = {
    "linsolve": System.solve,
    "solve": _solve,
    "product": partial(_multiply, ones=True),
    "multiply": partial(_multiply, ones=False),
    "sample": _sample,
    "apply": _apply,
}


def result_shape(name: str, nnz: int, last: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of an operation's result, from that of its last operand."""
    return (*last[:-2], nnz) if name == "sample" else tuple(last)


def run(name: str, owner: Owner, precision: str, transpose: bool, *arrays: Array) -> None:
    """The arrays are the operands and then ``out``. The precision is a solve's, or "" for none."""
    if arrays[-1].size:
        backend = backend_at(device_of(arrays[-1]))
        options = {"precision": as_dtype(precision)} if precision and name == "solve" else {}
        with backend.active((owner, *arrays)):
            OPERATIONS[name](owner, backend, transpose, *arrays, **options)
