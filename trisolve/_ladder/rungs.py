"""The rungs of the ladder, and what work costs on each device.

Prices are in nanoseconds of the machines that the manual names, but only their ratios count.
"""

import math
from typing import NamedTuple


class Rung(NamedTuple):
    """The figures are typical of finite elements and circuits, in two and three dimensions."""

    name: str
    gain: float  # It takes so many times fewer steps than the diagonal does,
    floor: float  # and these too.
    fill: float = 0  # The entries of L and U, for each of A's.
    price: float = 0  # Of building it on the host, for each of A's entries.
    drop: float | None = None


RUNGS = (
    Rung("the diagonal", 1, 0),
    Rung("fill=0", 3, 4, 1.1, 22),
    Rung("drop=0.02", 7, 4, 2, 50, 0.02),
    Rung("drop=0.003", 17, 4, 3.5, 110, 0.003),
    Rung("drop=0.0001", 80, 2, 8, 500, 1e-4),
    Rung("drop=1e-10", math.inf, 1.5, math.inf, math.inf, 1e-10),
    Rung("splu", math.inf, 1.5),
    Rung("splu with row swaps", math.inf, 1.5),
    Rung("splu for least squares", math.inf, 1.5),
)
DIAGONAL, NO_FILL, COARSE, FINE, NEARLY_EXACT, ALL_BUT_EXACT = range(6)
SPLU, SWAPPING, LEAST_SQUARES = range(6, 9)
MODIFIED_GAIN = 2  # What ``modified`` adds on diffusion, up to the fine rung.
SOLID = 2.5  # In three dimensions the floors are so many times higher, and small drops dearer.


class Prices(NamedTuple):
    step: float  # A step of cg with the diagonal costs this, and the next two.
    entry: float
    row: float
    basis: float  # gmres adds this for each row of each vector that it holds.
    factor: float  # An application of M adds this for each entry of L and U,
    level: float  # and this for each of their levels.
    build: float  # Any set-up of factors, whatever their size.
    no_fill: float  # For each of A's entries.
    crossing: float  # A row's way to the host and back.

    def of_step(self, n: int, nnz: int, basis: float) -> float:
        return self.step + self.entry * nnz + (self.row + self.basis * basis) * n

    def of_application(self, entries: float, levels: float) -> float:
        return self.factor * entries + self.level * 2 * levels

    def of_superlu_solve(self, n: int, entries: float) -> float:
        return 3e4 + 1.6 * entries + self.crossing * n

    def of_planning(self, entries: float) -> float:
        """For factors that are on the host."""
        return self.build + 22 * entries

    def of_refactorising(self, n: int, nnz: int, entries: float) -> float:
        """An entry takes part in about as many products as its row is long."""
        share = self.no_fill / RUNGS[NO_FILL].price
        return self.build / 4 + share * (5 * nnz + entries * (5 + 0.5 * entries / n))


CPU = Prices(1500, 0.22, 0.5, 0.35, 0.5, 0, 7e5, RUNGS[NO_FILL].price, 0)
GPU = Prices(2e4, 0.006, 0.03, 0.006, 0.008, 400, 4e6, 1, 3)
