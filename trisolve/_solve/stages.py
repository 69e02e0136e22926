"""An operator as a list of stages, each of which takes the last one's result.

A stage can be bound for dense vectors on the operator's device, and solves for sparse columns on
the host. So it holds its array in both memories. On the CPU it may also be one call of a kernel,
which a Krylov loop can make without Python.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import scipy.sparse as sp

from .._backends.base import ArrayOps
from .._backends.cpu.convert import convert, permuting_call, scaling_call
from .._data.arrays import Layout
from .._data.formats import FLOAT32, promote
from .._data.sparsity import Permutation
from .._types import Array, DType, HostArray, Out, Solve
from ..kernels.cpu.calls import KernelCall
from .values import Values


def _with_data(b: sp.csc_array, data: HostArray) -> sp.csc_array:
    return sp.csc_array((data, b.indices, b.indptr), shape=b.shape)


class Permute(NamedTuple):
    """x = b[order], in x's dtype. It cannot work in place.

    On the CPU this pass measured faster than to follow the order in a solve's scattered loads.
    """

    ops: ArrayOps
    permutation: Permutation
    on_host: Permutation

    @classmethod
    def of(cls, ops: ArrayOps, permutation: Permutation) -> "Permute":
        return cls(ops, Permutation(*map(ops.persistent, permutation)), permutation)

    def flipped(self, transpose: bool, conjugate: bool) -> "Permute":
        if not transpose:
            return self
        return Permute(self.ops, self.permutation.inverse, self.on_host.inverse)

    def bind(self, b: Layout, x: Layout) -> Solve:
        permute, order, dtype = self.ops.permute, self.permutation.order, x.dtype
        return lambda b, out: permute(b, order, dtype, out)

    def kernel_call(self, b: HostArray, x: HostArray) -> KernelCall:
        return permuting_call(self.on_host.order, b, x)

    def solve_sparse(self, b: sp.csc_array, dtype: DType) -> sp.csc_array:
        return sp.csc_array((b.data, self.on_host.rank[b.indices], b.indptr), shape=b.shape)


class Scale(NamedTuple):
    """x[i] = factors[i] b[i], in x's dtype. The factors are float64."""

    ops: ArrayOps
    factors: Array
    on_host: HostArray

    @classmethod
    def of(cls, ops: ArrayOps, factors: HostArray) -> "Scale":
        return cls(ops, ops.persistent(factors), factors)

    def flipped(self, transpose: bool, conjugate: bool) -> "Scale":
        return self

    def bind(self, b: Layout, x: Layout) -> Solve:
        scale, factors, dtype = self.ops.convert, self.factors, x.dtype
        return lambda b, out: scale(b, dtype, factors=factors, out=out)

    def kernel_call(self, b: HostArray, x: HostArray) -> KernelCall:
        return scaling_call(self.on_host, b, x)

    def solve_sparse(self, b: sp.csc_array, dtype: DType) -> sp.csc_array:
        return _with_data(b, convert(b.data, dtype, factors=self.on_host[b.indices]))


class Substitute(NamedTuple):
    """A solve with a triangle, or its transpose, conjugate or adjoint."""

    values: Values
    transpose: bool = False
    conjugate: bool = False

    def flipped(self, transpose: bool, conjugate: bool) -> "Substitute":
        return Substitute(self.values, self.transpose ^ transpose, self.conjugate ^ conjugate)

    def bind(self, b: Layout, x: Layout) -> Solve:
        return self.values.bind(self.transpose, self.conjugate, b, x)

    def kernel_call(self, b: HostArray, x: HostArray) -> KernelCall | None:
        return self.values.kernel_call(self.transpose, self.conjugate, b, x)

    def solve_sparse(self, b: sp.csc_array, dtype: DType) -> sp.csc_array:
        return self.values.solve_sparse(self.transpose, self.conjugate, b, dtype)


Stage: TypeAlias = Permute | Scale | Substitute
Around: TypeAlias = tuple[list[Stage], list[Stage]]  # The stages before some solves, and after.


def around(
    ops: ArrayOps, orders: Sequence[Permutation] | None, scales: Sequence[HostArray] | None = None
) -> Around:
    """For a matrix whose rows and columns are scaled, and then permuted. Equal sides share."""
    before, after = list[Stage](), list[Stage]()
    if scales:
        before.append(first := Scale.of(ops, scales[0]))
        after.append(first if scales[0] is scales[1] else Scale.of(ops, scales[1]))
    if orders:
        before.append(into := Permute.of(ops, orders[0]))
        back = into if orders[0] is orders[1] else Permute.of(ops, orders[1])
        after.insert(0, back.flipped(transpose=True, conjugate=False))
    return before, after


def flipped(stages: Sequence[Stage], transpose: bool, conjugate: bool) -> list[Stage]:
    """The stages of the operator's transpose, conjugate or adjoint."""
    return [stage.flipped(transpose, conjugate) for stage in stages[:: -1 if transpose else 1]]


def _between(x: DType) -> DType:
    """The dtype of the vector between two stages, which may lie outside the range of a 16-bit x."""
    return promote(x, FLOAT32)


def bind(stages: Sequence[Stage], b: Layout, x: Layout) -> Solve:
    """Return the solve that runs the stages in turn.

    The first makes the vector that the others work on, and only the last writes to ``out``.
    """
    if len(stages) == 1:
        return stages[0].bind(b, x)
    between = Layout.row_major(_between(x.dtype), x.shape)
    outer = [stage for stage in (stages[0], stages[-1]) if isinstance(stage, Substitute)]
    if b.dtype.itemsize <= 2 and outer:  # A solve takes its result's dtype from its b.
        wide, to = bind(stages, between, between), outer[0].values.analysis.backend.convert
        return lambda b, out: to(wide(to(b, between.dtype), None), x.dtype, out=out)
    first, last = stages[0].bind(b, between), stages[-1].bind(between, x)
    inner = [(stage.bind(between, between), type(stage) is not Permute) for stage in stages[1:-1]]
    ends_in_place = type(stages[-1]) is not Permute and x.dtype == between.dtype

    def solve(b: Array, out: Out) -> Array:
        vector = first(b, None)
        for step, in_place in inner:
            vector = step(vector, vector if in_place else None)
        return last(vector, vector if out is None and ends_in_place else out)

    return solve


def solve_sparse(stages: Sequence[Stage], b: sp.csc_array, dtype: DType, x: DType) -> sp.csc_array:
    """What ``bind`` does, for columns that stand for a b of this dtype. The result is sorted."""
    if len(stages) == 1:
        return stages[0].solve_sparse(b, dtype)
    b = _with_data(b, convert(b.data, between := _between(x)))
    for stage in stages:
        b = stage.solve_sparse(b, between)
    b.sort_indices()
    return _with_data(b, convert(convert(b.data, x), between))
