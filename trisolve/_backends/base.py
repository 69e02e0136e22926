"""What a back end and its plans offer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, Self, TypeAlias, TypeVar

from .._data.arrays import Layout
from .._data.formats import Route
from .._data.maps import EntryMap
from .._data.sparsity import Sparsity
from .._types import Array, DType, Out, SparseMatrix
from ..kernels.cpu.calls import KernelCall
from .machine import WholeMatrix


class Answer(Protocol):
    """A truth value. If a GPU finds it, the first look waits for it and for all earlier ones."""

    def __bool__(self) -> bool: ...


Record = TypeVar("Record")
PlanSolve: TypeAlias = Callable[[Array, Array, Out], Array]  # (values, b, out) -> x
Transposed: TypeAlias = Callable[[], tuple[Sparsity, Array]]  # It gives ``Sparsity.transposed``.


class Compressed(NamedTuple):
    """The index arrays of CSR or CSC, of the right lengths, and how to read them."""

    indptr: Array
    indices: Array
    by_rows: bool
    lower: bool
    unit: bool = False
    check: bool = False  # Whether to refuse a nonzero in the other triangle.
    regular: bool = False  # Whether to refuse a zero on the diagonal.

    @classmethod
    def of(cls, sparsity: Sparsity) -> "Compressed":
        return cls(sparsity.indptr, sparsity.indices, by_rows=True, lower=sparsity.lower)


class Scaling(NamedTuple):
    """Exponents, in the order of A's rows, for x = 2^columns M^-1 2^rows b. None stands for zeros.

    M holds the rounded values. ``weights`` turn the exponent of b[i] into that of b[i] / a[i, i],
    and are there only if b's columns may be scaled.
    """

    rows: Array | None = None
    columns: Array | None = None
    weights: Array | None = None


UNSCALED = Scaling()


class Call(NamedTuple):
    """All that a bound solve knows of its calls: everything but the numbers."""

    route: Route
    conjugate: bool  # Whether it solves with conj(A).
    b: Layout  # Not empty. Its shape is (n,) or (..., n, k).
    x: Layout  # That of ``out``, which may be None if this is row-major.

    @property
    def k(self) -> int:
        """The columns that the kernel sees in each item."""
        return (self.b.shape[-1] if len(self.b.shape) > 1 else 1) << self.route.split

    @property
    def items(self) -> int:
        return math.prod(self.b.shape[:-2])


class Part(NamedTuple):
    """L or U: where the value of each entry comes from, and where it goes."""

    sparsity: Sparsity
    sources: Array  # Offsets among A's values, or ``ZERO``.
    slots: Array  # Offsets in the result, as ``Plan.slots`` gives them.
    result: Array  # Of A's dtype.


class Task(NamedTuple):
    """An incomplete factorisation on a given pattern, computed in double precision.

    With a ``flip`` it is Cholesky's, and U is the transpose of L. For U's entry (i, j), the sources
    of ``lower`` are then those of a[j, i], and the sources of ``upper`` those of a[i, j].
    """

    values: Array  # A's.
    lower: Part
    upper: Part
    flip: Array | None  # For each entry of U, the offset of the same one in L.
    schedule: Any  # From this back end's ``schedule``.
    shift: float = 0.0  # Cholesky factorises A + shift diag(A).
    has_both: bool = False  # Whether Cholesky's A has both triangles, or only one.
    tolerance: float = 0.0  # How far the two may differ, relative to the diagonal.
    # For LU, by row: the least pivot; and what replaces a smaller one, negated where it has.
    floors: tuple[Array, Array] | None = None
    # The share of the dropped fill that goes onto the diagonal; the v for which L U v is to be A v,
    # or None for ones; and by row, v times the entries of A that have no place, or None for zeros.
    modification: tuple[float, Array | None, Array | None] | None = None
    precision: DType | None = None  # The format that every operation is rounded to, on the host.


class Verdict(NamedTuple):
    """A row is -1 if there is none."""

    breakdown: int  # The first row that breaks down.
    is_finite: bool  # Whether that row's entries are.
    out_of_range: int  # The first row of L, or else of U, that the results' dtype cannot hold.
    doubt: bool  # Whether Cholesky's A may not be Hermitian, finite, and positive on its diagonal.


class NeedsValidationError(Exception):
    """A direct kernel met input that only validation can repair or explain."""


class Plan(ABC):
    """How a kernel visits a sparsity. It holds no values, and remembers no solve."""

    @property
    def info(self) -> dict[str, Any]:
        return {}

    @property
    def for_setup(self) -> tuple[Array, ...]:
        """The arrays that it holds and no solve reads."""
        return ()

    @abstractmethod
    def sources(self, sparsity: Sparsity) -> Array | None:
        """For each of its values, the offset in the sparsity or ``ZERO``; None for the identity."""

    @abstractmethod
    def slots(self, sparsity: Sparsity) -> Array:
        """Each entry's offset among the plan's values; and after those, the padding's."""

    @abstractmethod
    def bind(self, values: Layout, scaling: Scaling, call: Call) -> PlanSolve:
        """Return the whole solve for such calls: it orders, scales and rounds b and x.

        The values are row-major, of shape (size,), or (..., size) with leading axes that broadcast
        to b's. ``out`` is b or lies apart from it.
        """

    def substitution(self, values: Array, b: Array, x: Array) -> KernelCall | None:
        """The call of a CPU kernel that substitutes from one vector to another, if one will do."""
        return None


class ArrayOps(Protocol):
    """Work on arrays in one memory: the host's, or one GPU's."""

    def fetched(self, array: Array) -> Array:
        """Any array in this memory, for the current stream; a copy only if it must move."""

    def persistent(self, array: Array) -> Array:
        """Any array in this memory, outside any pool, and ready for every stream.

        On a GPU that is always a copy.
        """

    def kept(self, record: Record) -> Record:
        """The record, ``moved`` to ``persistent`` arrays; on a GPU, in one allocation.

        Those that are outside any pool stay as they are, and nothing waits for them.
        """

    def transposed(self, sparsity: Sparsity) -> tuple[Sparsity, Array]:
        """``Sparsity.transposed``, for one in this memory."""

    def room(self, sizes: Sequence[int], dtype: DType, persistent: bool) -> list[Array]:
        """Empty arrays; if ``persistent``, in one allocation."""

    def packed(self, array: Array, dtype: DType) -> Array:
        """The array as kernels take it, in a dtype that holds its values; itself if it is so."""

    def permute(self, source: Array, order: Array, dtype: DType, out: Out) -> Array:
        """The rows source[order], rounded to ``dtype``. ``out`` lies apart from ``source``."""

    def gather(
        self, values: Array, entries: EntryMap | None, dtype: DType, persistent: bool = False
    ) -> Array:
        """Row-major values[..., entries]; ``values`` itself may do for the identity.

        Duplicates add up in ``dtype``. The result can be as one of the method ``persistent``.
        """

    def equal(self, pairs: Sequence[tuple[Array, Array]]) -> Answer:
        """Whether each pair of index arrays, of one shape and dtype, holds the same numbers."""

    def has_zero(self, values: Array) -> Answer: ...

    def has_nonzero(self, values: Array) -> Answer: ...

    def has_nonfinite(self, values: Array) -> Answer: ...

    def exceeds(self, values: Array, low: float, high: float) -> Answer:
        """Whether the larger finite part of some value is not zero and outside this range."""

    def weights(self, values: Array) -> Array:
        """Minus the exponent of each value, as int16; ``WEIGHTLESS`` for zero, Inf and NaN."""

    def peaks(self, b: Array, weights: Array) -> Array:
        """For each column, the largest exponent of b[i] plus weights[i], over finite nonzeros.

        Only ``convert`` can read them.
        """

    def convert(
        self,
        source: Array,
        dtype: DType,
        *,
        factors: Array | None = None,
        shifts: Array | None = None,
        peaks: Array | None = None,
        undo: bool = False,
        conjugate: bool = False,
        round_to_odd: bool = False,
        out: Out = None,
    ) -> Array:
        """Row-major round(source[i, j] factors[i] 2^(shifts[i] + PEAK_EXPONENT - peaks[j])).

        ``factors`` are float64. ``undo`` negates the columns' part of the exponent.
        ``round_to_odd`` is for a float32 value on its way to 16 bits. If there is nothing to do,
        the result is ``source`` itself. ``out`` may have any layout, and is ``source`` or lies
        apart from it.
        """


class Backend(ArrayOps, Protocol):
    """A device that solves. Call its other methods inside ``active()``."""

    name: str
    folds_order: bool  # Whether its plans follow a sparsity's ``order`` with no further pass.

    def active(self, needed: tuple[object, ...] = ()) -> AbstractContextManager[object]:
        """A context in which this device is the current one.

        Work can be captured into a CUDA graph only if it names the operators and arrays that it
        needs. The graph keeps them alive.
        """

    def sets_up(self, matrix: SparseMatrix | Sparsity) -> bool:
        """Whether this CSR, CSC or COO matrix, which need not be valid, is set up on a GPU."""

    def on_host(self) -> Self:
        """The same device, with all its set-up on the host; itself if it is so already."""

    def setup_stream(self) -> AbstractContextManager[object]:
        """A context for work on persistent arrays alone, which does not wait for the caller's."""

    def to_device(self, array: Array) -> Array:
        """A user's NumPy or CuPy array in this memory; a copy only if it must move."""

    def synchronize(self) -> None: ...

    def setup_threads(self, entries: int) -> int:
        """How many threads may share the set-up of a triangle with so many entries."""

    def tile(self, sparsity: Sparsity, columns: int) -> Any:
        """Choose the order and the tiles in which to take rows, for so many right-hand sides."""

    def plan(self, sparsity: Sparsity, tiling: Any) -> Plan:
        """Write out the plan for a tiling of this triangle; or of its transpose, in reverse."""

    def pick(self, planned: Callable[[int], Any], k: int, items: int, once: bool) -> Plan:
        """Choose the plan for k right-hand sides of each of a batch's items.

        ``planned`` gives a plan by its columns. ``once`` says that the values serve no other solve.
        """

    def schedule(
        self,
        lower: Sparsity,
        upper: Sparsity,
        flip: Array | None,
        flipped: Transposed,
        plan: Any,
        is_modified: bool,
    ) -> Any:
        """What ``factorise`` needs to know of these positions, as a record that can be ``kept``.

        ``flip`` is as in a ``Task``. Without one, ``flipped`` gives U's transpose. The plan is L's.
        """

    def factorise(self, task: Task) -> Verdict:
        """Write the task's results. It waits once, and earlier answers come along."""

    def whole_matrix(self, indptr: Array, indices: Array, values: Array) -> WholeMatrix:
        """For sorted CSR in this memory, which it shares and which has rows."""

    def direct(self, matrix: Compressed, data: Array, b: Array, dtype: DType) -> Array:
        """Solve without a plan, or raise ``NeedsValidationError``. A may be on the host."""

    def sample(self, entries: tuple[Array, ...], left: Array, right: Array, out: Array) -> None:
        """out[e] = -sum_j left[rows[e], j] right[columns[e], j], or 0 where both are -1.

        ``entries`` is those two arrays. Here and in ``multiply`` the others have one dtype and one
        batch shape, and ``out`` is row-major and not empty.
        """

    def multiply(self, groups: tuple[Array, ...], values: Array, x: Array, out: Array) -> None:
        """out[i] = -sum_e values[offsets[e]] x[others[e]], for e from starts[i] to starts[i + 1].

        ``groups`` is starts, offsets and others. A negative offset stands for a value of one.
        """
