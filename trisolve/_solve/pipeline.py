"""A solve in separate passes, on any back end: scale and round b, run a kernel, scale x back."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._backends.base import Backend, Scaling
from .._data.formats import Route, component
from .._data.sparsity import Sparsity
from .._data.validation import too_large
from .._types import DType

Core = Callable[..., Any]  # ``BarePlan.substitute``, with its values given.


def in_order_of(sparsity: Sparsity, backend: Backend, core: Core) -> Core:
    """The core for vectors in the order of A's rows: permute, solve, permute."""
    if sparsity.order is None:
        return core

    def reordered(b: Any, dtype: DType, out: Any = None) -> Any:
        x = core(backend.convert(b, b.dtype, take=sparsity.order), dtype)
        return backend.convert(x, dtype, take=sparsity.rank, out=out)

    return reordered


def run(
    backend: Backend,
    core: Core,
    scaling: Scaling,
    route: Route,
    b: Any,
    conjugate: bool = False,
    out: Any = None,
) -> Any:
    """Solve for b, a non-empty array of the back end. ``conjugate`` solves with conj(A)."""
    conjugate = conjugate and route.x.kind == "c"
    try:
        if route.plain and not conjugate and scaling.rows is scaling.columns is None:
            if out is None:
                return core(backend.convert(b, route.x), route.x)
            if out.flags.carray:
                return core(backend.convert(b, route.x), route.x, out)
        return _in_passes(backend, core, scaling, route, b, conjugate, out)
    except MemoryError as error:
        if backend.name != "cpu" or b.ndim != 2:
            raise
        raise too_large(b.shape) from error


def _in_passes(
    backend: Backend, core: Core, scaling: Scaling, route: Route, b: Any, conjugate: bool, out: Any
) -> Any:
    peaks = backend.peaks(b, scaling.weights) if route.normalise else None
    convert = partial(backend.convert, peaks=peaks, conjugate=conjugate)
    rhs = convert(b, route.arithmetic, shifts=scaling.rows, round_to_odd=route.x.itemsize == 2)
    if route.split:
        # No 16-bit format has a complex dtype, so the parts are widened before they are paired.
        x = core((rhs if b.ndim > 1 else rhs[:, None]).view(component(rhs.dtype)), route.x)
        x = backend.convert(x, component(route.result)).view(route.result).reshape(b.shape)
    else:
        x = core(rhs, route.x)
    return convert(x, route.result, shifts=scaling.columns, undo=True, out=out)
