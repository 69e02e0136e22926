"""A method at work on one right-hand side: starting it, taking steps, and finding its x."""

import math
from typing import NamedTuple

import numpy as np

from .._backends.base import Backend
from .._backends.machine import Application, WholeMatrix
from .._backends.program import Vectors
from .._data.arrays import array_module
from .._data.formats import FLOAT64, promote
from .._types import Array
from ..kernels.cpu.hessenberg import least_squares
from ..kernels.cpu.instructions import BROKEN, HALTED, HISTORY, RUNNING, STEPS
from .methods import Form, script

_HEADWAY = 0.5  # Of the first residual.


class Operands(NamedTuple):
    """A and M on one back end, for vectors of A's dtype."""

    backend: Backend
    A: WholeMatrix
    M: Application | Array  # The array is a diagonal.
    is_linear: bool = False  # Whether M is known to be, to the rounding of those vectors.
    is_negated: bool = False  # Whether M is for -A. Only cg can tell.

    def applied(self, vector: Array) -> Array:
        """M times a vector in double precision, outside any loop."""
        convert, dtype = self.backend.convert, self.A.dtype
        wide = promote(dtype, FLOAT64)
        if not isinstance(self.M, Application):
            return vector * convert(self.M, wide)
        self.M.apply(convert(vector, dtype), solved := array_module(vector).empty(self.A.n, dtype))
        return -convert(solved, wide) if self.is_negated else convert(solved, wide)


class Loop:
    """Use it inside ``backend.active()``. The form's facts about M and the weights are filled in.

    ``steps`` are those since the start, and ``size`` is the residual that the method has computed,
    over the first. Once it ``is_broken``, or ``is_full``, it can only start anew.
    """

    def __init__(self, operands: Operands, form: Form, weights: Array | None = None) -> None:
        self._operands, self._backend, self._weights = operands, operands.backend, weights
        is_diagonal = not isinstance(operands.M, Application)
        is_flexible = not operands.is_linear and form.method != "bicgstab"
        facts = is_flexible, is_diagonal, weights is not None, *form[4:-1], operands.is_negated
        self._equip(Form(form.method, *facts))
        self.steps, self.size, self.is_broken = 0, math.inf, False

    def _equip(self, form: Form) -> None:
        A, M = self._operands.A, self._operands.M
        self.form, self._script = form, script(form)
        self._machine = A.machine(self._script.code, M if isinstance(M, Application) else None)
        self.most_steps = self._machine.most_steps
        for vector, values in (self._script.weights, self._weights), (self._script.diagonal, M):
            if vector:
                self._backend.convert(values, A.dtype, out=self.vector(vector))

    def vector(self, name: Vectors) -> Array:
        return self._machine.vector(name.first)

    @property
    def is_full(self) -> bool:
        return self.form.method == "gmres" and self.steps == self.form.length

    @property
    def is_unsuited(self) -> bool:
        """Whether it has broken down for good. One that keeps directions may just need new ones."""
        return self.is_broken and not (self.form.length and self.size <= _HEADWAY)

    def start(self, r: Array, largest: float) -> None:
        """Begin on A x = r. About r's largest size, so that the vectors can be kept in range."""
        self._unit = math.ldexp(1, min(max(math.frexp(largest)[1] - 1, -1022), 1022))
        own = self.vector(self._script.r)
        self._backend.convert(r * (1 / self._unit), own.dtype, out=own)
        self._machine.run(self._script.start)
        self.steps, self.size, self.is_broken = 0, math.inf, False

    def advance(self, count: int, goal: float = 0.0) -> list[float]:
        """Take up to so many steps, until ``size`` is at most the goal. Returns each new size.

        It also halts at a size that is huge or not finite, and then counts as broken.
        """
        steps, count = self._script.steps, min(count, self.most_steps)
        first, last = (min(own, len(steps) - 1) for own in (self.steps, self.steps + count - 1))
        repeats = count if first == len(steps) - 1 and self.form.method != "gmres" else 1
        self._machine.run((steps[first][0], steps[last][1]), repeats, goal)
        self._scalars = self._machine.read()
        flags = self._scalars[:HISTORY].real.view(np.int64).tolist()
        sizes = self._scalars[HISTORY : HISTORY + flags[STEPS]].real.tolist()
        self.steps, self.size = self.steps + len(sizes), sizes[-1] if sizes else self.size
        is_lost = flags[HALTED] != RUNNING and not self.size <= goal
        self.is_broken = flags[HALTED] == BROKEN or is_lost or not sizes
        return sizes

    def lengthen(self, length: int) -> None:
        """Let gmres's present cycle go on to this many steps."""
        before, machine, scalars = self._script, self._machine, self._scalars
        self._equip(self.form._replace(length=length))
        for old, new in zip(before.kept, self._script.kept, strict=True):
            if not isinstance(old, Vectors):
                self._machine.write(new.first, scalars[old.span])
                continue
            for k in range(old.count):
                source = machine.vector(old.first + k)
                self._backend.convert(source, source.dtype, out=self._machine.vector(new.first + k))
        self._scalars = self._machine.read()

    def solution(self) -> Array:
        """x after the steps so far, as a new array in double precision."""
        results, wide = self._script.results, promote(self._operands.A.dtype, FLOAT64)
        if self.form.method == "gmres":
            (H, y), size = self._script.small, self._script.unit
            found = np.zeros(self.steps + 1, self._scalars.dtype)
            found[0], rotations = self._scalars[size.first], np.empty((self.steps, 2), found.dtype)
            least_squares(self._scalars[H.span].copy(), found, rotations)
            self._machine.write(y.first, found[:-1])
        self._machine.run(results[min(max(self.steps, 1), len(results)) - 1])
        return self._backend.convert(self.vector(self._script.x), wide) * self._unit
