"""An operator as a list of stages, each of which takes the last one's result."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from .._backends.base import ArrayOps
from .._data.arrays import Layout
from .._data.formats import FLOAT32, promote
from .._data.sparsity import Permutation
from .._types import Array, Out, Solve
from .values import Values


class Permute(NamedTuple):
    """x = b[order], in x's dtype. The permutation lies where the vectors do.

    On the CPU this pass measured faster than to follow the order in a solve's scattered loads.
    """

    ops: ArrayOps
    permutation: Permutation

    def flipped(self, transpose: bool, conjugate: bool) -> "Permute":
        return Permute(self.ops, self.permutation.inverse) if transpose else self

    def bind(self, b: Layout, x: Layout) -> Solve:
        permute, order, dtype = self.ops.permute, self.permutation.order, x.dtype
        return lambda b, out: permute(b, order, dtype, out)


class Substitute(NamedTuple):
    """A solve with a triangle, or its transpose, conjugate or adjoint. It can work in place."""

    values: Values
    transpose: bool = False
    conjugate: bool = False

    def flipped(self, transpose: bool, conjugate: bool) -> "Substitute":
        return Substitute(self.values, self.transpose ^ transpose, self.conjugate ^ conjugate)

    def bind(self, b: Layout, x: Layout) -> Solve:
        return self.values.bind(self.transpose, self.conjugate, b, x)


Stage: TypeAlias = Permute | Substitute


def flipped(stages: Sequence[Stage], transpose: bool, conjugate: bool) -> list[Stage]:
    """The stages of the operator's transpose, conjugate or adjoint."""
    return [stage.flipped(transpose, conjugate) for stage in stages[:: -1 if transpose else 1]]


def bind(stages: Sequence[Stage], b: Layout, x: Layout) -> Solve:
    """Return the solve that runs the stages in turn. Only the first and the last may permute.

    The first makes the vector that the others work on, and only the last writes to ``out``.
    """
    if len(stages) == 1:
        return stages[0].bind(b, x)
    # The vector between two solves may lie outside the range of a 16-bit x.
    between = Layout.row_major(promote(x.dtype, FLOAT32), x.shape)
    if b.dtype.itemsize <= 2 and isinstance(stages[0], Substitute):
        wide, convert = bind(stages, between, between), stages[0].values.analysis.backend.convert
        return lambda b, out: convert(wide(convert(b, between.dtype), None), x.dtype, out=out)
    first, last = stages[0].bind(b, between), stages[-1].bind(between, x)
    inner = [stage.bind(between, between) for stage in stages[1:-1]]
    ends_in_place = isinstance(stages[-1], Substitute)

    def solve(b: Array, out: Out) -> Array:
        vector = first(b, None)
        for step in inner:
            step(vector, vector)
        return last(vector, vector if out is None and ends_in_place else out)

    return solve
