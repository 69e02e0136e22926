"""The bounds on the memory and the work of a set-up."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._backends.cpu.pauses import State, resumed


class OverBudgetError(Exception):
    """The factors would be too full, or a step would take too much work. Users never see it."""


@dataclass
class Budget:
    """What a matching, an ordering and a factorisation with all its shifts may take together.

    Work is counted in a factorisation's products, and other steps by what takes about as long.
    """

    entries: int = 0  # Of L and U together.
    products: float = math.inf
    spent: int = 0  # The products so far.

    def spend(self, products: int) -> None:
        self.spent += products
        if self.spent > self.products:
            raise OverBudgetError

    def run(
        self,
        kernel: Callable[..., tuple[State, int, int]],
        state: State,
        *arguments: Any,
        most: float = math.inf,
    ) -> tuple[State, int]:
        """``resumed``, at this budget's expense. Returns the last state, and why it stopped."""
        most = min(most, self.products - self.spent + 1)
        state, why, work = resumed(kernel, state, *arguments, most=most)
        self.spend(work)
        return state, why
