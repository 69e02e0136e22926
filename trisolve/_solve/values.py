"""One set of a triangle's values: what a solver has, and each factor of a preconditioner."""

from functools import partial
from typing import Any

import scipy.sparse as sp

from .._backends.base import UNSCALED, Call, Plan, Scaling
from .._backends.cpu.threads import together
from .._backends.passes import needs_no_pass
from .._data.arrays import Layout, moved, on_device, to_host
from .._data.memory import arrays_in
from .._data.options import Options
from .._data.triangle import Triangle
from .._data.validation import working_dtype
from .._types import Array, DType, HostArray, Solve
from ..kernels.cpu.calls import KernelCall
from .analysis import PATTERN_ORDER, Analysis, Maps, Target
from .rounding import Rounded, losses, round_triangle
from .sparse import SparseSolve


class Values:
    """An array for each plan in use, and the unrounded data only where rounding lost something.

    The arrays are in the back end's memory, and one is always that of ``analysis.first``. The
    unrounded data lies with the sparsity. ``dtype`` is that of the user's matrix. A first set of
    values has no ``maps``: most solvers never get another, so it drops each map after use. Threads
    may race here as in ``Analysis``.
    """

    def __init__(
        self,
        analysis: Analysis,
        maps: Maps | None,
        dtype: DType,
        options: Options,
        arrays: dict[Plan, Array],
        scaling: Scaling = UNSCALED,
        unrounded: Array | None = None,
    ) -> None:
        self.analysis, self.dtype, self.options = analysis, dtype, options
        self._maps = maps or Maps(analysis, keeps=False)
        self._arrays, self._unrounded = arrays, unrounded
        # By direction. A transpose that is rounded apart gets its own when it is first used.
        self._scalings = {False: scaling, True: scaling} if unrounded is None else {False: scaling}
        self._underflows = self._subnormals = 0  # The most in either direction.
        self._sparse: dict[bool, SparseSolve] = {}  # By direction.

    @classmethod
    def from_triangle(
        cls,
        analysis: Analysis,
        maps: Maps | None,
        triangle: Triangle,
        options: Options,
        with_transpose: bool = False,
    ) -> "Values":
        """Round a triangle's values for the first plan. They may keep data that is on the host."""
        triangle = Triangle(analysis.sparsity, analysis.ops.fetched(triangle.data), triangle.dtype)
        rounded = round_triangle(triangle, options)
        scaling = moved(rounded.scaling, analysis.backend.persistent)
        unrounded = analysis.ops.persistent(triangle.data) if rounded.is_lossy else None
        values = cls(analysis, maps, triangle.dtype, options, {}, scaling, unrounded)
        values._count(triangle, rounded)

        def add(transpose: bool) -> None:
            own = values._round(transpose) if transpose and rounded.is_lossy else rounded
            values._add(*analysis.plan(True, waits=True) if transpose else analysis.first, own)

        steps = [partial(add, False), partial(add, True)][: 1 + with_transpose]
        together(steps, analysis.backend.setup_threads(analysis.sparsity.nnz))
        return values

    def _count(self, triangle: Triangle, rounded: Rounded) -> None:
        underflows, subnormals = losses(triangle, rounded)
        self._underflows = max(self._underflows, underflows)
        self._subnormals = max(self._subnormals, subnormals)

    def _round(self, transpose: bool) -> Rounded:
        """Round the unrounded data again, and keep the scaling of that direction."""
        triangle = Triangle(self.analysis.sparsity, self._unrounded, self.dtype)
        rounded = round_triangle(triangle, self.options, transpose)
        self._count(triangle, rounded)
        if transpose not in self._scalings:
            scaling = moved(rounded.scaling, self.analysis.backend.persistent)
            self._scalings.setdefault(transpose, scaling)
        return rounded

    def _add(self, plan: Plan, target: Target, rounded: Rounded) -> None:
        """Give a plan values that were just rounded."""
        ops, data = self.analysis.ops, rounded.data
        array = self._maps.from_pattern.gather(ops, data, target, data.dtype, persistent=True)
        self._arrays.setdefault(plan, self.analysis.for_solves(array))

    def _load(self, plan: Plan, target: Target, transpose: bool) -> None:
        """Give a later plan its values."""
        if self._unrounded is not None:
            self._add(plan, target, self._round(transpose))
            return
        backend, first = self.analysis.backend, self._arrays[self.analysis.first[0]]
        array = self._maps.from_first.gather(backend, first, target, first.dtype, persistent=True)
        self._arrays.setdefault(plan, array)

    def _plan(self, transpose: bool, k: int) -> tuple[Plan, Array]:
        """That for k columns, and its values, which it gets when it is first used."""
        plan, target = self.analysis.plan(transpose, k)
        if plan not in self._arrays:
            with self.analysis.backend.setup_stream():
                self._load(plan, target, transpose)
        return plan, self._arrays[plan]

    def bind(self, transpose: bool, conjugate: bool, b: Layout, x: Layout) -> Solve:
        """Return the solve for arrays that lie so."""
        call = Call(self.options.route(self.dtype, b.dtype), conjugate, b, x)
        plan, array = self._plan(transpose, call.k)
        return partial(plan.bind(Layout.of(array), self._scalings[transpose], call), array)

    def kernel_call(
        self, transpose: bool, conjugate: bool, b: HostArray, x: HostArray
    ) -> KernelCall | None:
        """The same for two vectors of one dtype, if one call of a CPU kernel is all of it."""
        (plan, array), route = self._plan(transpose, 1), self.options.route(self.dtype, b.dtype)
        is_whole = route.x == b.dtype and needs_no_pass(self._scalings[transpose], route, conjugate)
        return plan.substitution(array, b, x) if is_whole else None

    def solve_sparse(
        self, transpose: bool, conjugate: bool, b: sp.csc_array, dtype: DType
    ) -> sp.csc_array:
        """Solve on the host, for columns that stand for a b of this dtype."""
        if transpose not in self._sparse:
            self._sparse.setdefault(transpose, SparseSolve(self.triangle, self.options, transpose))
        return self._sparse[transpose].solve(b, self.options.route(self.dtype, dtype), conjugate)

    @property
    def device(self) -> str:
        """The option that builds them again. If they followed A to a GPU, it names none."""
        return self.options.device or self.analysis.backend.name.partition(":")[0]

    @property
    def triangle(self) -> Triangle:
        """The triangle on the host, before rounding. Never write to it."""
        analysis, data = self.analysis, self._unrounded
        if data is not None and not on_device(data):
            return Triangle(analysis.sparsity, data, self.dtype)
        with analysis.backend.active(), analysis.backend.setup_stream():
            if data is None:
                first = analysis.ops.fetched(self._arrays[analysis.first[0]])
                from_first, dtype = (
                    Maps(analysis, keeps=False).from_first,
                    working_dtype(self.dtype),
                )
                data = from_first.gather(analysis.ops, first, PATTERN_ORDER, dtype)
            return Triangle(analysis.sparsity.on_host(), to_host(data), self.dtype)

    @property
    def info(self) -> dict[str, Any]:
        sparsity, precision = self.analysis.sparsity, self.options.precision
        first = self._arrays[plan := self.analysis.first[0]]
        # The sparsity, which a block on the CPU reads as it is, does not count.
        shared = set(map(id, arrays_in(sparsity, [own.for_setup for own in self._arrays])))
        read = (a for a in arrays_in(self._arrays, self._scalings) if id(a) not in shared)
        return {
            "device": self.analysis.backend.name,
            "lower": sparsity.lower,
            "reordered": sparsity.permutation is not None,
            "rows": sparsity.n,
            "nonzeros": sparsity.nnz,
            "storage": self.options.storage_for(self.dtype).name,
            "precision": None if precision is None else precision.name,
            "scaled": self._scalings[False].rows is not None,
            "underflows": self._underflows,
            "subnormals": self._subnormals,
            **plan.info,
            "padded_entries": first.size,
            "value_bytes": first.nbytes,
            "bytes": sum(array.nbytes for array in read if on_device(array) == on_device(first)),
        }
