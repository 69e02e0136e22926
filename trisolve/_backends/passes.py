"""A solve in separate passes, around a kernel that only substitutes: scale, round and permute."""

from collections.abc import Callable
from typing import TypeAlias

from .._data.arrays import on_device
from .._data.formats import Route, component
from .._data.sparsity import Permutation
from .._data.validation import too_large
from .._types import Array, DType, Out
from .base import ArrayOps, PlanSolve, Scaling

# (values, b, dtype, out) -> x of that dtype, for b in the arithmetic's. All are row-major.
Substitution: TypeAlias = Callable[..., Array]


def in_order(
    ops: ArrayOps, substitute: Substitution, permutation: Permutation | None
) -> Substitution:
    """The substitution for vectors in the order of A's rows: permute, solve, permute."""
    if permutation is None:
        return substitute

    def reordered(values: Array, b: Array, dtype: DType, out: Out) -> Array:
        x = ops.permute(b, permutation.order, b.dtype, None)
        x = substitute(values, x, dtype, x if x.dtype == dtype else None)
        return ops.permute(x, permutation.rank, dtype, out)

    return reordered


def needs_no_pass(scaling: Scaling, route: Route, conjugate: bool) -> bool:
    """Whether the substitution is the whole solve."""
    is_conjugated = conjugate and route.x.kind == "c"
    return route.plain and not is_conjugated and scaling.rows is scaling.columns is None


def in_passes(
    ops: ArrayOps, substitute: Substitution, scaling: Scaling, route: Route, conjugate: bool = False
) -> PlanSolve:
    """Return the whole solve; see ``Plan.bind``. A pass with nothing to do is left out."""
    conjugate, dtype = conjugate and route.x.kind == "c", route.x
    convert, packed = ops.convert, ops.packed
    (rows, columns, weights), arithmetic, result = scaling, route.arithmetic, route.result
    to_odd = dtype.itemsize == 2
    unscaled = needs_no_pass(scaling, route, conjugate)

    def scaled(values: Array, b: Array, out: Out) -> Array:
        peaks = ops.peaks(b, weights) if route.normalise else None
        rhs = convert(
            b, arithmetic, shifts=rows, peaks=peaks, conjugate=conjugate, round_to_odd=to_odd
        )
        if route.split:
            parts = (rhs if b.ndim > 1 else rhs[:, None]).view(component(rhs.dtype))
            # No 16-bit format has a complex dtype, so the parts are widened before they are paired.
            x = convert(substitute(values, parts, dtype, None), component(result))
            x = x.view(result).reshape(b.shape)
        else:
            is_spare = rhs is not b and rhs.dtype == dtype
            x = substitute(values, rhs, dtype, rhs if is_spare else None)
        return convert(
            x, result, shifts=columns, peaks=peaks, undo=True, conjugate=conjugate, out=out
        )

    def solve(values: Array, b: Array, out: Out) -> Array:
        try:
            if unscaled and (out is None or out.flags.carray):
                rhs = packed(b, dtype)  # If that is a copy, it can become x.
                return substitute(values, rhs, dtype, rhs if out is None and rhs is not b else out)
            return scaled(values, b, out)
        except MemoryError as error:
            if on_device(b) or b.ndim != 2:
                raise
            raise too_large(b.shape) from error

    return solve
