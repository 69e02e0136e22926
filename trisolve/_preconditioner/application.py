"""Applying a preconditioner: permute, solve, solve, permute."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._backends.base import Backend
from .._data.arrays import packed
from .._data.formats import FLOAT32, promote
from .._data.sparsity import inverted
from .._solve.prepared import PreparedTriangle
from .._types import DType, HostArray
from ..kernels.cpu.gather import take

Application = Callable[[Any, Any], Any]  # (b, out) -> x
Takes = list[tuple[Any, Any]]  # For rows and columns: what to take on the way in, and out.


def takes_of(permutations: tuple[HostArray, HostArray] | None, backend: Backend) -> Takes:
    def pair(order: HostArray) -> tuple[Any, Any]:
        return backend.persistent(inverted(order)), backend.persistent(order)

    if permutations is None:
        return []
    rows, columns = permutations
    return [pair(rows)] * 2 if rows is columns else [pair(rows), pair(columns)]


class _Solve(NamedTuple):
    factor: PreparedTriangle
    transpose: bool
    conjugate: bool


def _solves(
    lower: PreparedTriangle, upper: PreparedTriangle | None, transpose: bool, conjugate: bool
) -> list[_Solve]:
    if upper is None:  # The transpose of L L^H is its conjugate.
        conjugate ^= transpose
        return [_Solve(lower, False, conjugate), _Solve(lower, True, not conjugate)]
    factors = (upper, lower) if transpose else (lower, upper)
    return [_Solve(factor, transpose, conjugate) for factor in factors]


def _in_general(solves: list[_Solve], into: Any, back: Any, b: DType) -> Application:
    first, second = (partial(solve.factor.solve, *solve[1:]) for solve in solves)
    convert, dtype = solves[0].factor.backend.convert, solves[0].factor.result_dtype(b)
    if into is None and b.itemsize > 2:
        return lambda b, out: second(first(b), out)
    wide = promote(dtype, FLOAT32)  # The middle vector may lie outside a 16-bit result's range.
    return lambda b, out: convert(
        second(first(convert(b, wide, take=into))), dtype, take=back, out=out
    )


def _for_a_host_vector(kernels: list[Any], into: Any, back: Any) -> Application:
    """The step of an iterative solver, with little of Python between the kernels.

    The permutations have passes of their own, which measured faster than to follow them in the
    solves' scattered loads and stores.
    """
    first, second = kernels

    def apply(b: HostArray, out: HostArray | None) -> HostArray:
        b = packed(b, b.dtype)
        x = out if out is not None and out.flags.carray else np.empty(len(b), b.dtype)
        middle = x if into is None else np.empty(len(b), b.dtype)
        if into is not None:
            take(b, into, middle)
        first(b if into is None else middle, middle)
        second(middle, middle)
        if into is not None:
            take(middle, back, x)
        if out is not None and out is not x:
            out[:] = x
        return x

    return apply


def application(
    lower: PreparedTriangle,
    upper: PreparedTriangle | None,
    takes: Takes,
    transpose: bool,
    conjugate: bool,
    dtype: DType,
    is_vector: bool,
) -> Application:
    """For a b of this dtype. Call it inside ``backend.active()``."""
    solves = _solves(lower, upper, transpose, conjugate)
    into, back = (takes[transpose][0], takes[not transpose][1]) if takes else (None, None)
    if is_vector:
        kernels = [solve.factor.bare_kernel(*solve[1:], dtype) for solve in solves]
        if all(kernels):
            return _for_a_host_vector(kernels, into, back)
    return _in_general(solves, into, back, dtype)
