"""What a back end's ``factorise`` is given, and what it reports."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._data.sparsity import Sparsity
from .._types import Array, DType, HostArray

# What ``Sparsity.transposed`` gives, on first need.
Transposed: TypeAlias = Callable[[], tuple[Sparsity, Array]]


class Part(NamedTuple):
    """L or U: where the value of each entry comes from, and where it goes."""

    sparsity: Sparsity
    sources: Array  # Offsets among A's values, or ``ZERO``.
    slots: Array  # Offsets in the result.
    result: Array  # Of A's dtype.


class Modification(NamedTuple):
    """A share of the dropped fill goes onto the diagonal. At 1, L U v = A v."""

    share: float
    v: HostArray
    dropped: HostArray  # By row: v times the entries of A that have no place in the factors.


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
    answers: Sequence[object] = ()  # Those that a GPU still owes come with the verdict.
    shift: float = 0.0  # Cholesky factorises A + shift diag(A).
    has_both: bool = False  # Whether Cholesky's A has both triangles, or only one.
    tolerance: float = 0.0  # How far the two may differ, relative to the diagonal.
    # For LU, by row: the least pivot; and what replaces a smaller one, negated where it has.
    floors: tuple[Array, Array] | None = None
    modification: Modification | None = None  # Only the host has this, and the next.
    precision: DType | None = None  # The format to which every operation is rounded.


class Verdict(NamedTuple):
    """A row is -1 if there is none."""

    breakdown: int  # The first row that breaks down.
    is_finite: bool  # Whether that row's entries are.
    out_of_range: int  # The first row of L, or else of U, that the results' dtype cannot hold.
    doubt: bool  # Whether Cholesky's A may be other than Hermitian, finite, and positive definite.
