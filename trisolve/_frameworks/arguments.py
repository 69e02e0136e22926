"""Validation of what the bindings are given. It reads types and shapes, and never a number."""

from typing import Any

from .._data.vectors import batch_shape, check_rows, check_values
from .._solve.operator import Flipped, Inverse
from .._solve.pattern import Pattern
from .operations import Owner


def check_pattern(P: object) -> None:
    if not isinstance(P, Pattern):
        raise TypeError(
            f"P is a {type(P).__name__}; pass trisolve.Pattern(A), or give a solver to apply"
        )


def check_shapes(values: Any, b: Any, n: int, nnz: int) -> None:
    """Check the operands of a solve with a pattern of n rows and so many values."""
    check_values(values, nnz)
    check_rows(tuple(b.shape), n, batched=True)
    if values.ndim > 1 and b.ndim > 2:
        batch_shape(values, b)


def unflipped(M: Inverse) -> tuple[Inverse, bool, bool]:
    """The solver or preconditioner behind M; whether M transposes it; whether it conjugates it."""
    if not isinstance(M, Inverse):
        raise TypeError(
            f"M is a {type(M).__name__}; pass one of trisolve's solvers or preconditioners, or its "
            ".T or .H, and give a Pattern to solve"
        )
    return (M._base, *M._flags) if isinstance(M, Flipped) else (M, False, False)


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
    ):
        found = " and ".join(f"{array.dtype} {tuple(array.shape)}" for array in operands)
        raise ValueError(f"{found} do not fit {owner!r}; pass arrays of its rows and entries")
