"""What a back end offers a Krylov method: a whole matrix, and a machine that runs a program."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from .._types import Array, DType, HostArray
from .program import Code

Figures = TypeVar("Figures", "Survey", "Norms")


class Survey(NamedTuple):
    """Of a matrix. A number's size is that of its larger part, and a row's is the sum of those."""

    skew: float  # A sum of the entries with random factors, which cancel if it is Hermitian.
    couplings: float  # The sum of the sizes off the diagonal.
    largest_row: float
    over_smallest_row: float  # The reciprocal.
    over_smallest_diagonal: float


class Norms(NamedTuple):
    """Of r = b - A x, of b, and of the terms |A| |x| + |b|. ``scaled`` divides by the rows' sizes.

    The first six are sums of squares, in the units that were asked for. The others are maxima.
    """

    r: float
    b: float
    terms: float
    scaled_r: float
    scaled_b: float
    scaled_terms: float
    largest_scaled_r: float
    largest_share: float  # Of r in the terms.
    largest_x: float


def folded(kind: type[Figures], table: HostArray) -> Figures:
    """The figures of all rows, from a line for each part of them."""
    sums = 2 if kind is Survey else 6
    if len(table) == 1:
        return kind(*table[0].tolist())
    return kind(*table[:, :sums].sum(axis=0).tolist(), *table[:, sums:].max(axis=0).tolist())


class Application(NamedTuple):
    """M, for contiguous vectors of one dtype."""

    apply: Callable[[Array, Array], object]  # (b, out)
    calls: HostArray | None = None  # On the CPU: the same, as a table of ``kernels/cpu/calls.py``.


class Machine(Protocol):
    """The vectors and scalars of one program, in the back end's memory."""

    most_steps: int  # That one run should take.

    def vector(self, number: int) -> Array:
        """A view of it."""

    def write(self, first: int, scalars: HostArray) -> None: ...

    def run(self, section: Sequence[int], repeats: int = 1, goal: float = 0.0) -> None:
        """Run a range of passes so many times, or until it halts. A GPU does not wait for that.

        Once it has halted, M may still be applied, but nothing else changes.
        """

    def read(self) -> HostArray:
        """The scalars, until the next run. A GPU waits once."""


class WholeMatrix(Protocol):
    """A square matrix in the back end's memory. Every sum has a fixed order."""

    n: int
    dtype: DType

    def survey(self) -> tuple[Array, Survey]:
        """The size of each row, which is never zero; and the figures."""

    def measure(
        self, sizes: Array, x: Array, b: Array, units: tuple[float, float]
    ) -> tuple[Array, Norms]:
        """b - A x, and its figures, for the rows' sizes and contiguous vectors in double precision.

        The two units multiply the plain and the scaled sizes before those are squared.
        """

    def machine(self, code: Code, M: Application | None) -> Machine:
        """Its vectors have the matrix's dtype."""
