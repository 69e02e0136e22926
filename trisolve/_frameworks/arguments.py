"""Validation of what the bindings are given. Of a framework's arrays it reads no number."""

import json
from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import DTypeLike

from .._calls.linear_solver import LinearSolver
from .._calls.solving import Settings
from .._data.foreign import is_traced
from .._data.formats import FLOAT32, as_format, complex_if
from .._data.options import Options, check_formats
from .._data.validation import as_matrix, canonical, check_shape
from .._data.vectors import batch_shape, check_rows, check_values
from .._solve.operator import Flipped, Inverse
from .._solve.pattern import Pattern
from .._solve.pickling import plain_options
from .._types import Matrix
from .operations import Owner

# A general matrix: the form, as ``raw_matrix`` takes it; the rows; the values; two index arrays.
Listing: TypeAlias = tuple[str, int, Any, Any, Any]

_SETTINGS = dict.fromkeys(Settings._fields)
_OPTIONS = {"precision": None, "storage": None, "scale": True, "device": None, "threads": None}


def check_pattern(P: object) -> None:
    if not isinstance(P, Pattern):
        raise TypeError(
            f"P is a {type(P).__name__}; pass trisolve.Pattern(A), or give a solver to apply"
        )


def check_shapes(values: Any, b: Any, name: str, n: int, nnz: int) -> None:
    """Check the values and the vectors of that name, for a pattern of n rows and so many values."""
    check_values(values, nnz)
    check_rows(tuple(b.shape), n, name, batched=True)
    if values.ndim > 1 and b.ndim > 2:
        batch_shape(values, b)


def precision_name(precision: DTypeLike, is_complex: bool) -> str:
    """A solve's precision as a graph can hold it."""
    check_formats(complex_if(is_complex, FLOAT32), found := as_format(precision, "precision"))
    return found.name


def unflipped(M: Inverse) -> tuple[Inverse, bool, bool]:
    """The solver or preconditioner behind M; whether M transposes it; whether it conjugates it."""
    if isinstance(M, Inverse):
        return (M._base, *M._flags) if isinstance(M, Flipped) else (M, False, False)
    if is_traced(M):
        raise TypeError(
            "M is an array that JAX traces, which is what it makes of an operator that it does not "
            "know; import trisolve.jax before the call, and pass each term of a sum or a product "
            "as an argument of its own"
        )
    raise TypeError(
        f"M is a {type(M).__name__}; pass one of trisolve's solvers or preconditioners, or its "
        ".T or .H, and give a Pattern to solve"
    )


def check_operands(name: str, owner: Owner, nnz: int, operands: tuple[Any, ...]) -> None:
    """Check what a graph passes: it may run with another owner than it was traced with."""
    first, last = operands[0], operands[-1]
    shape, expected = tuple(last.shape), (*last.shape[:-2], getattr(owner, "nnz", 0))
    if not (
        isinstance(owner, Inverse) == (name == "apply")
        and shape[-2:][:1] == (owner._n,)
        and nnz == expected[-1]
        and first.shape == (shape if name in ("apply", "sample") else expected)
        and (first.dtype, first.device) == (last.dtype, last.device)
        and not (getattr(owner, "_is_complex", False) and "complex" not in str(last.dtype))
    ):
        found = " and ".join(f"{array.dtype} {tuple(array.shape)}" for array in operands)
        raise ValueError(f"{found} do not fit {owner!r}; pass arrays of its rows and entries")


def check_solver(solver: object, n: int, rows: Callable[[Any], int] = lambda own: own._n) -> None:
    """``rows`` gives a solver's, in the form that the framework traces."""
    if not isinstance(solver, LinearSolver):
        raise TypeError(
            f"solver is a {type(solver).__name__}; pass a trisolve.LinearSolver, and give a "
            "preconditioner to that, or without a solver as M="
        )
    if (own := rows(solver)) != n:
        raise ValueError(f"A has {n} rows and the solver {own}; make a new LinearSolver for it")


def settings_for(has_solver: bool, has_M: bool, **keywords: Any) -> str:
    """The keywords of a ``LinearSolver`` other than M, checked, in JSON for a graph to hold.

    The text is empty if a solver is given, and only then.
    """
    if unknown := sorted(keywords.keys() - _SETTINGS.keys() - _OPTIONS.keys()):
        raise TypeError(
            f"linsolve has no keyword {unknown[0]!r}; use M, x0, trans, "
            f"{', '.join(_SETTINGS | _OPTIONS)}, and read the steps from a solver's report"
        )
    if has_solver and (given := ["M"] * has_M + [*keywords]):
        raise TypeError(f"a solver has its own {given[0]}; pass that to trisolve.LinearSolver")
    if has_solver:
        return ""
    settings = Settings.checked(*(keywords.get(*item) for item in _SETTINGS.items()))
    options = Options.checked(*(keywords.get(*item) for item in _OPTIONS.items()))
    return json.dumps(settings._asdict() | plain_options(options))


def system_size(shape: tuple[int, ...]) -> int:
    """The rows of a framework's sparse matrix."""
    if len(shape) > 2:
        raise ValueError(
            f"A has shape {shape}; pass a batch as (values, (rows, columns)), with values of shape "
            "(..., nnz), or solve one matrix at a time"
        )
    check_shape(shape)
    return shape[0]


def listed_apart(A: tuple[Any, ...], b_shape: tuple[int, ...]) -> Listing:
    """For ``(values, (rows, columns))``, whose size is b's."""
    if len(A) != 2 or not hasattr(A[1], "__len__") or len(A[1]) != 2 or not b_shape:
        raise TypeError(
            "A is a tuple, but not (values, (rows, columns)) for a b with one axis or more; pass "
            "that, or a sparse matrix"
        )
    return "coo", b_shape[-2:][0], A[0], A[1][0], A[1][1]


def listed_constant(A: Matrix) -> Listing:
    """For a matrix that is not the framework's own, and so has no derivative."""
    matrix = canonical(as_matrix(A))
    return "csr", matrix.shape[0], matrix.data, matrix.indptr, matrix.indices


def check_system(values: Any, b: Any, x0: Any, n: int) -> None:
    """x0 is None, or has the shape of b or of x."""
    check_shapes(values, b, "b", n, values.shape[-1] if values.ndim else 1)
    if x0 is not None and x0.shape != b.shape:
        shape = *batch_shape(values, b), *b.shape[-2:]
        if x0.shape != shape:
            raise ValueError(f"x0 has shape {tuple(x0.shape)}; pass one of x's, {shape}")
