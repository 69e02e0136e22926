"""What a back end offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from .._data.formats import Route
from .._data.maps import EntryMap
from .._data.sparsity import Sparsity
from .._types import DType, HostArray

# Each column of b is scaled so that its largest |b[i] / a[i, i]| is near 2^PEAK_EXPONENT. In
# float16 that lets x grow by 2^11 along the solve, and keeps entries down to 2^-18 of it normal.
PEAK_EXPONENT = 4
WEIGHTLESS = -8192  # Keeps a row below every peak: an Inf or a NaN must not set the others' scale.


class Compressed(NamedTuple):
    """The index arrays of CSR or CSC, of the right lengths, and how to read them."""

    indptr: Any
    indices: Any
    by_rows: bool
    lower: bool
    unit: bool = False
    check: bool = False  # Whether to refuse a nonzero in the other triangle.
    regular: bool = False  # Whether to refuse a zero on the diagonal.

    @classmethod
    def of(cls, sparsity: Sparsity) -> "Compressed":
        return cls(sparsity.indptr, sparsity.indices, by_rows=True, lower=sparsity.lower)


class Scaling(NamedTuple):
    """The exponents of a rounded triangle, as arrays of the back end in the order of A's rows."""

    rows: Any = None
    columns: Any = None
    weights: Any = None


class NeedsValidationError(Exception):
    """A direct kernel met input that only validation can repair or explain."""


class Plan(ABC):
    """How a kernel visits a sparsity. It holds no values: each solve brings its own.

    Those are row-major, of shape (size,), or (..., size) with a b of shape (..., n, k) whose
    leading axes they broadcast to. ``out`` is b or lies apart from it.
    """

    @property
    @abstractmethod
    def arrays(self) -> list[Any]:
        """Those that its kernel reads."""

    @property
    def host_arrays(self) -> list[Any]:
        return self.arrays

    @property
    def info(self) -> dict[str, Any]:
        return {}

    def kernel(self, values: Any) -> Callable[[HostArray, HostArray], None] | None:
        """If it has one, a function of (b, x) that substitutes on row-major host vectors."""
        return None

    @abstractmethod
    def sources(self, sparsity: Sparsity) -> HostArray | None:
        """For each of its values, the offset in the sparsity or ``ZERO``; None for the identity."""


class BarePlan(Plan):
    """Its kernel only substitutes. Other passes scale, round and reorder the vectors."""

    @abstractmethod
    def substitute(self, values: Any, b: Any, dtype: DType, out: Any = None) -> Any:
        """x of that dtype, for b in the arithmetic's. Both are row-major."""


class FusedPlan(Plan):
    """Its kernel does all of a solve, on b and ``out`` as they lie."""

    @abstractmethod
    def solve(
        self, values: Any, scaling: Scaling, route: Route, b: Any, conjugate: bool, out: Any
    ) -> Any: ...


class Values(Protocol):
    """Work on a matrix's values, in the memory where they live."""

    def gather(self, values: Any, entries: EntryMap | None, dtype: DType, lasting: bool) -> Any:
        """Row-major values[..., entries]; ``values`` itself may do for the identity.

        A ``lasting`` result is as one of ``Backend.persistent``. Duplicates add up in ``dtype``.
        """

    def equal(self, first: Any, second: Any) -> bool:
        """For index arrays of one shape and dtype."""

    def has_zero(self, values: Any) -> bool: ...

    def has_nonzero(self, values: Any) -> bool: ...

    def exceeds(self, values: Any, low: float, high: float) -> bool:
        """Whether the larger finite part of some value is not zero and outside this range."""

    def weights(self, diagonal: Any) -> Any:
        """Minus the exponent of each value, as lasting int16; ``WEIGHTLESS`` for Inf and NaN."""


class Backend(Protocol):
    """Arrays are the back end's own, of shape (n,) or (n, k), except where the host is named."""

    name: str
    folds_order: bool  # Whether its plans follow a sparsity's ``order`` with no further pass.

    @property
    def values(self) -> Values: ...

    def active(self) -> AbstractContextManager[Any]:
        """The context in which every other method is called."""

    def aside(self) -> AbstractContextManager[Any]:
        """A context for work on lasting arrays alone, which does not wait for the caller's."""

    def to_device(self, array: Any) -> Any:
        """A user's NumPy or CuPy array as the back end's own; a copy only if it must move."""

    def persistent(self, array: HostArray) -> Any:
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
        out: Any = None,
    ) -> Any:
        """Row-major round(source[take[i], j] 2^(shifts[i] + PEAK_EXPONENT - peaks[j])).

        ``undo`` negates the columns' part of the exponent. ``round_to_odd`` is for a float32
        value on its way to 16 bits. If there is nothing to do, the result is ``source`` itself.
        ``out`` may have any layout, and lies apart from ``source``.
        """

    def plan(self, sparsity: Sparsity, columns: int) -> Plan:
        """The plan that takes so many right-hand sides at a time."""

    def pick(self, planned: Callable[[int], Any], k: int, items: int, once: bool) -> Plan:
        """The plan for k right-hand sides of each of a batch's items.

        ``planned`` gives a plan by its columns. ``once`` says that the values serve no other solve.
        """

    def direct(self, matrix: Compressed, data: Any, b: Any, dtype: DType) -> Any:
        """Solve without a plan, or raise ``NeedsValidationError``. A may be on the host."""

    def sample(self, entries: tuple[Any, ...], left: Any, right: Any, out: Any) -> None:
        """out[e] = -sum_j left[rows[e], j] right[columns[e], j], or 0 where both are -1.

        ``entries`` is those two arrays. Here and in ``multiply`` the others have one dtype and one
        batch shape, and ``out`` is row-major and not empty.
        """

    def multiply(self, groups: tuple[Any, ...], values: Any, x: Any, out: Any) -> None:
        """out[i] = -sum_e values[offsets[e]] x[others[e]], for e from starts[i] to starts[i + 1].

        ``groups`` is starts, offsets and others.
        """
