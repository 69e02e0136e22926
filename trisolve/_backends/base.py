"""What a back end offers."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from .._data.formats import DType, Route
from .._data.triangle import Triangle
from ..kernels.cpu.jit import Array

# Each column of b is scaled so that its largest |b[i] / a[i, i]| is near 2^PEAK_EXPONENT. In
# float16 that lets x grow by 2^11 along the solve, and keeps entries down to 2^-18 of it normal.
PEAK_EXPONENT = 4

Core = Callable[[Any, DType], Any]  # (row-major b in the arithmetic's dtype, dtype of x) -> x


class Compressed(NamedTuple):
    """CSR or CSC whose arrays have the right lengths and whose contents are still unchecked."""

    indptr: Any
    indices: Any
    data: Any
    by_rows: bool
    lower: bool
    unit: bool
    check: bool

    @classmethod
    def of(cls, triangle: Triangle) -> "Compressed":
        return cls(*triangle.arrays, by_rows=True, lower=triangle.lower, unit=False, check=False)


class Scaling(NamedTuple):
    """The exponents of a rounded triangle, as arrays of the back end."""

    rows: Any = None
    columns: Any = None
    weights: Any = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self if array is not None)


class NeedsValidationError(Exception):
    """A direct kernel met input that only validation can repair or explain."""


class Plan(Protocol):
    @property
    def info(self) -> dict[str, Any]: ...

    @property
    def host_arrays(self) -> list[Array]: ...

    def with_values(self, triangle: Triangle) -> "Plan":
        """A plan for a triangle of the same pattern, sharing the analysis."""


class Backend(Protocol):
    """Arrays are the back end's own, of shape (n,) or (n, k), except where the host is named."""

    name: str
    planned_columns: float  # The most that a plan is given; ``direct`` takes wider blocks.

    def active(self) -> AbstractContextManager[Any]:
        """The context in which every other method is called."""

    def to_device(self, array: Any) -> Any:
        """A user's NumPy or CuPy array as the back end's own; a copy only if it must move."""

    def persistent(self, array: Array) -> Any:
        """A host array as the back end's own, for as long as a solver lives."""

    def synchronize(self) -> None: ...

    def peaks(self, b: Any, weights: Any) -> Any:
        """For each column, the largest exponent of b[i] plus weights[i], over finite nonzeros."""

    def convert(
        self,
        source: Any,
        dtype: DType,
        *,
        take: Any = None,
        shifts: Any = None,
        peaks: Any = None,
        undo: bool = False,
        conjugate: bool = False,
        round_to_odd: bool = False,
    ) -> Any:
        """Row-major round(source[take[i], j] 2^(shifts[i] + PEAK_EXPONENT - peaks[j])).

        ``undo`` negates the columns' part of the exponent. ``round_to_odd`` is for a float32
        value on its way to 16 bits. If there is nothing to do, the result is ``source`` itself.
        """

    def plan(self, triangle: Triangle) -> Plan: ...

    def solve(self, plan: Any, scaling: Scaling, route: Route, b: Any, conjugate: bool) -> Any:
        """What ``pipeline.run`` does, with one of this back end's plans as the kernel."""

    def direct(self, matrix: Compressed, b: Any, dtype: DType) -> Any:
        """Solve without a plan, or raise ``NeedsValidationError``. A may be on the host."""
