"""A solve in separate passes, on any back end: scale and round b, run a kernel, scale x back."""

from typing import Any

from .._data.formats import Route, component
from .base import Backend, Core, Scaling


def run(
    backend: Backend, core: Core, scaling: Scaling, route: Route, b: Any, conjugate: bool = False
) -> Any:
    """Solve for b, a non-empty array of the back end. ``conjugate`` solves with conj(A)."""
    conjugate = conjugate and route.x.kind == "c"
    peaks = backend.peaks(b, scaling.weights) if route.normalise else None
    rhs = backend.convert(
        b,
        route.arithmetic,
        shifts=scaling.rows,
        peaks=peaks,
        conjugate=conjugate,
        round_to_odd=route.x.itemsize == 2,
    )
    if route.split:
        # No 16-bit format has a complex dtype, so the parts are widened before they are paired.
        x = core(rhs.reshape(len(b), -1).view(component(rhs.dtype)), route.x)
        x = backend.convert(x, component(route.result)).view(route.result).reshape(b.shape)
    elif b.ndim == 2 and b.shape[1] == 1:
        x = core(rhs.reshape(-1), route.x).reshape(b.shape)
    else:
        x = core(rhs, route.x)
    return backend.convert(
        x, route.result, shifts=scaling.columns, peaks=peaks, undo=True, conjugate=conjugate
    )
