"""What the two rules for stopping share: their settings, their reports, and when to give up."""

from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from .._types import Array
from .system import Iterate

GAIN = 0.99  # An error that stays above this share of an earlier one has not fallen.
ROUNDING = 1e-15  # An error this small may be all rounding.
_SOARS = 10  # A residual that has grown so many times is diverging, even if not step by step.


class Settings(NamedTuple):
    steps: Callable[..., Iterator[Iterate]]
    rtol: float
    maxiter: int
    in_doubt: int  # It takes the place of maxiter for an x that solves every row and is in doubt.
    patience: int  # The solves in a row that may bring no gain.


class Step(NamedTuple):
    """Where one solve with M left a column."""

    x: Array
    error: float  # The normwise backward error.


class Outcome(NamedTuple):
    x: Array
    reason: str


Run: TypeAlias = Generator[Step, None, Outcome]


def diverges(residuals: Sequence[float]) -> bool:
    """From the residual's norm at the last gain, and after each solve since."""
    steadily = all(earlier < GAIN * later for earlier, later in pairwise(residuals))
    return steadily or residuals[-1] > _SOARS * residuals[0]
