"""Running a loop to a goal: how often to look at it, and when to give up.

Whatever is decided here is decided at a step that does not depend on how often it looks.
"""

import math
from collections.abc import Callable
from enum import Enum

from .loop import Loop
from .methods import Form

CYCLE = 32  # The steps after which gmres starts afresh, if they have gained enough.
ENOUGH = 0.25  # Otherwise its cycle is doubled,
LONGEST_CYCLE, MOST_BASIS_BYTES = 512, 2**30  # within these limits.
SHORTEST = 4  # With exact factors it has room for so many steps at first, as memory takes time.
KEPT_BYTES = 2**24  # For the directions that cg keeps against a noisy M. A cache holds them.
FIRST_REVIEW = 256  # From so many steps on, twice in each doubling, a method must have gained.


class End(Enum):
    GOAL = "goal"
    FULL = "full"  # gmres has finished a cycle.
    DRIFT = "drift"  # Rounding has parted the true residual from the loop's. Its caller sees that.
    BREAKDOWN = "breakdown"
    STAGNATION = "stagnation"
    MAXITER = "maxiter"


def first_form(method: str, is_noisy: bool, n: int, itemsize: int, is_exact: bool = False) -> Form:
    """For vectors of n such items. bicgstab has no form that bears noise, so gmres stands in."""
    if method == "cg":
        kept = min(KEPT_BYTES // (2 * n * itemsize), LONGEST_CYCLE, n) * is_noisy
        return Form(method, length=1 << kept.bit_length() >> 1)
    if method == "gmres" or is_noisy:
        return Form("gmres", length=min(SHORTEST if is_exact else CYCLE, n))
    return Form(method)


def longest_cycle(loop: Loop, n: int, itemsize: int) -> int:
    affordable = MOST_BASIS_BYTES // (n * itemsize * (1 + loop.form.is_flexible))
    return min(max(affordable, CYCLE), LONGEST_CYCLE, n)


def _forecast(sizes: list[float], goal: float) -> int:
    """The steps until the next look. A GPU applies M in those that come after the goal, in vain."""
    most, half = 5 * len(sizes) + 2, len(sizes) // 2
    if half and 0 < goal < sizes[-1] < sizes[-1 - half]:
        rate = math.log(sizes[-1] / sizes[-1 - half]) / half
        if rate < 0:
            return min(most, int(math.log(goal / sizes[-1]) / rate) + 2)
    return most


def _has_stalled(loop: Loop, sizes: list[float]) -> bool:
    half = len(sizes) // 2
    return loop.form.method != "gmres" and min(sizes[half:]) > min(sizes[:half]) / 2


def search(
    loop: Loop,
    goal: float,
    allowed: int,
    sizes: list[float],
    longest: int,
    is_sure: Callable[[], bool],
    after_step: Callable[[], object] | None,
) -> End:
    """Take up to ``allowed`` steps. ``sizes`` has those since the loop's start, and grows.

    ``longest`` is gmres's limit. A method that ``is_sure`` to converge may rest for any time.
    """
    stop = loop.steps + allowed
    while loop.steps < stop:
        gap = max(FIRST_REVIEW // 2, 1 << loop.steps.bit_length() >> 2)
        review = max(FIRST_REVIEW, (loop.steps // gap + 1) * gap)
        count = min(_forecast(sizes, goal), stop - loop.steps, review - loop.steps)
        sizes += (found := loop.advance(1 if after_step else count, goal))
        if after_step and found:
            after_step()
        if loop.size <= goal:
            return End.GOAL
        if loop.is_broken:
            return End.BREAKDOWN
        if loop.is_full:
            if (loop.size <= ENOUGH and loop.steps >= CYCLE) or loop.steps >= longest:
                return End.FULL
            loop.lengthen(min(2 * loop.steps, longest))
        elif loop.steps == review and _has_stalled(loop, sizes) and not is_sure():
            return End.STAGNATION
    return End.MAXITER
