"""``refine``'s three iterations for one column, as generators of iterates.

Each step is one solve with M. When to stop is the caller's business; a generator ends by itself
only when it cannot go on.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from .._backends.machine import Application
from .._krylov.loop import Loop
from .._krylov.methods import Form
from .._krylov.search import CYCLE, first_form
from .._types import Array
from .judge import largest
from .system import Column, Iterate, System

Matvec: TypeAlias = Callable[[Array], Array]  # M, in the caller's units.


class Aim(NamedTuple):
    """The residual that an iteration works on."""

    weights: Array | float  # Of the rows, in its norm.
    # M is not shown what is this small at its row's scale. In a large row it can still be so large
    # that a narrow M loses the other rows beside it.
    floor: float


def refinement(
    M: Matvec, _: int, system: System, b: Column, at: Iterate, aim: Aim
) -> Iterator[Iterate]:
    """x += M (b - A x)."""
    while True:
        yield (at := system.corrected(b, at, system.solved(M, system.unsolved(b, at, *aim))))


def in_loops(
    method: str, M: Matvec, restart: int, system: System, b: Column, at: Iterate, aim: Aim
) -> Iterator[Iterate]:
    """The flexible form of gmres, or of cg, which hands over if A or M proves indefinite.

    gmres minimises |weights r|. cg minimises the error's energy, whatever the aim.
    """
    is_cg, factor = method == "cg", 0.0
    weights = system.weights**0.5 if is_cg else aim.weights * system.xp.ones(len(at.x))

    def apply(v: Array, out: Array) -> None:
        nonlocal factor
        z = system.solved(M, v * (abs(weights * v) > aim.floor) if aim.floor and not is_cg else v)
        if not factor:  # Any multiple of M will do, so it takes one whose squares are in range.
            size = system.length(weights * system.multiply(z))
            factor = math.ldexp(1, -math.frexp(size)[1]) if 1e-300 < size < math.inf else 1.0
        out[:] = factor * z

    if is_cg:
        form = first_form(method, True, len(at.x), at.x.itemsize)._replace(is_row_scaled=True)
    else:
        form = Form(method, length=min(restart, CYCLE), is_careful=True)
    loop = Loop(system.operands(Application(apply)), form, weights)
    residual = system.unsolved(b, at, *aim)
    while 0 < (length := system.length(weights * residual)) < math.inf:
        start = at
        loop.start(residual, length)
        while not (loop.is_broken or (loop.is_full and loop.steps == restart)):
            if loop.is_full:
                loop.lengthen(min(2 * loop.steps, restart))
            loop.advance(1)
            yield (at := system.corrected(b, start, correction := loop.solution()))
            residual = system.unsolved(b, at, *aim)
            # Once rounding parts the true residual from the loop's own, only a new start helps.
            if not system.length(weights * residual) < 2 * loop.size * length:
                break
        if is_cg and loop.is_unsuited:
            yield from in_loops("gmres", M, restart, system, b, at, aim)
            return
        if loop.is_broken and not largest(correction):
            return
