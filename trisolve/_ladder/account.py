"""What the ladder remembers from solve to solve: the M in hand, and what its choices rest on."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .._krylov.operands import Given
from .._preconditioner import Preconditioner
from .._solve.reading import Source
from .._types import HostArray
from .direct import Factorisation
from .rungs import LEAST_SQUARES, RUNGS, Prices


class Held(NamedTuple):
    """An M, and how it has fared."""

    given: Given
    rung: int | None = None  # None for the user's.
    source: Source | None = None  # That of a ``Factorisation``, which is stored in its place.
    is_stale: bool = False  # Whether it is of an earlier matrix.
    is_inherited: bool = False  # Whether its factors' pattern is, at least.
    was_kept: bool = False  # Whether it has served while it was stale.
    usual: float | None = None  # The steps of a whole solve while it was not stale.
    jitter: float = 0  # Those that the first change of the matrix added, as it would to a new M.
    excess: float = 0  # The steps beyond all these since then.
    served: int = 0  # The right-hand sides that it, and those below it, have solved for.

    @property
    def name(self) -> str:
        name = "the given M" if self.rung is None else RUNGS[self.rung].name
        return name + " of an earlier matrix" * self.is_stale

    @property
    def is_fresh(self) -> bool:
        return not (self.is_stale or self.is_inherited)

    @property
    def entries(self) -> int:
        """Of L and U. An operator of another library counts as having none."""
        if isinstance(M := self.given.M, Preconditioner):
            return sum(M._factors.parts[side].analysis.sparsity.nnz for side in (0, -1))
        return M.entries if isinstance(M, Factorisation) else 0

    @property
    def can_be_refactorised(self) -> bool:
        return isinstance(M := self.given.M, Preconditioner) and not M._recipe.is_given

    @property
    def can_be_planned(self) -> bool:
        return isinstance(self.given.M, Factorisation) and self.rung != LEAST_SQUARES

    def application(self, prices: Prices) -> float:
        """The price of applying it."""
        if isinstance(M := self.given.M, Factorisation):
            return prices.of_superlu_solve(M.shape[0], M.entries)
        levels = 0
        if prices.level and isinstance(M, Preconditioner):
            levels = M._values.analysis.first[0].info.get("levels", 0)
        return prices.of_application(self.entries, levels)


@dataclass
class Account:
    """What has been learnt of the matrices on one pattern."""

    need: float = 0  # The diagonal's steps, judging by the latest rung below splu.
    guess: float = 0  # The same, by the diameter of the graph.
    failed: list[int] = field(default_factory=list)  # The rungs that did not serve.
    sizes: dict[int, tuple[float, float]] = field(default_factory=dict)  # By the rung.
    # The steps of a solve, and the entries, on each rung below splu that has been tried.
    counted: dict[int, tuple[float, int]] = field(default_factory=dict)
    order: HostArray | None = None  # Of minimum degree, once splu has used it.
    misses: int = 0  # The renewals since an M last served a later matrix.
    solves: int = 0  # With the present matrix,
    span: int = 0  # and with the last one before it that had any.
    is_transposed: bool = False  # Whether a solve has been, so that factors need a second plan.
    is_diffusion: bool | None = None
    dimensions: int | None = None  # As in ``Traits``.
    is_local: bool = True  # Whether neighbours have numbers that are close.
    is_solid: bool | None = None  # Whether the graph is far more compact than a mesh in a plane.
    is_indefinite: bool = False
    is_in_doubt: bool = False  # Whether incomplete factors are likely to fail.

    def copied(self) -> "Account":
        return replace(self, failed=[*self.failed], sizes={**self.sizes}, counted={**self.counted})
