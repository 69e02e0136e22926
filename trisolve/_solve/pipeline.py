"""One triangular solve on any back end: scale and round b, run a kernel, scale x back."""

from dataclasses import dataclass
from typing import Any

from .._backends.base import Backend, Core
from .._data.arrays import on_device, to_device_of, to_host
from .._data.formats import FLOAT64, Route, component
from .._data.options import Options
from .rounding import Rounded


@dataclass(frozen=True)
class Scaling:
    """The exponents of a ``Rounded`` triangle, as arrays of the back end."""

    rows: Any = None
    columns: Any = None
    weights: Any = None

    @classmethod
    def of(cls, rounded: Rounded, options: Options, backend: Backend) -> "Scaling":
        may_normalise = options.scale and options.precision not in (None, FLOAT64)
        arrays = rounded.rows, rounded.columns, rounded.weights() if may_normalise else None
        return cls(*(None if array is None else backend.keep(array) for array in arrays))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in vars(self).values() if array is not None)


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
        sticky=route.x.itemsize == 2,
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


def like(b: Any, x: Any) -> Any:
    """x as an array of b's kind."""
    if not on_device(b):
        return to_host(x)
    return x if on_device(x) else to_device_of(b, x)
