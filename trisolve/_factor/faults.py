"""The facts of a factorisation that failed. The public call adds a remedy to them."""

from enum import Enum, auto

from .._types import DType
from .recipe import Recipe


class Cause(Enum):
    """Why there are no factors, as far as the remedy depends on it."""

    DIAGONAL = auto()  # A's has a zero; for Cholesky, an entry that is not positive.
    NEGATIVE = auto()  # The same, and every entry of it is negative.
    NOT_HERMITIAN = auto()
    ONLY_LOWER = auto()  # The same, and A has only that triangle.
    ONLY_UPPER = auto()
    PIVOT = auto()  # One is zero; for Cholesky, not positive.
    RANGE = auto()  # An entry of a factor leaves the range of its format.
    GROWTH = auto()  # The entries of an LU grow without bound as it fills in.
    UNSTABLE = auto()  # The factors exist, but their solves are useless.
    UNSTABLE_IN_SINGLE = auto()  # The same, by a margin that double precision would bear.
    TOO_FULL = auto()
    NO_CHOICE = auto()  # No recipe that ``preconditioner`` tried gave useful factors.


class FactorError(Exception):
    """A fault in words, and its cause. Users never see this class."""

    def __init__(self, fault: str, cause: Cause) -> None:
        super().__init__(fault)
        self.cause = cause


def bad_pivot(recipe: Recipe, row: int, shift: float | None) -> FactorError:
    """Only Cholesky has a shift."""
    fault = f"meets a zero pivot in row {row}"
    if shift is not None:
        fault = f"breaks down in row {row} with shift {shift:g}: the pivot is not positive"
    return FactorError(f"{recipe.title} {fault}", Cause.PIVOT)


def out_of_range(row: int, dtype: DType) -> FactorError:
    return FactorError(f"row {row} of a factor leaves the range of {dtype}", Cause.RANGE)
