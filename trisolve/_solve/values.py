"""One set of a triangle's values: what a solver has, and each factor of a preconditioner."""

from functools import partial
from typing import Any

from .._backends.base import UNSCALED, Call, Plan, Scaling
from .._backends.cpu.ops import HOST
from .._data.arrays import Layout, on_device, to_host
from .._data.memory import arrays_in, host_bytes
from .._data.options import Options
from .._data.triangle import Triangle
from .._data.validation import working_dtype
from .._types import Array, DType, HostArray, Solve
from .analysis import PATTERN_ORDER, Analysis, Maps, Target
from .rounding import Rounded, round_triangle


class Values:
    """An array for each plan in use, and the unrounded data only where rounding lost something.

    The arrays are in the back end's memory, and one is always that of ``analysis.first``. ``dtype``
    is that of the user's matrix. A first set of values has no ``maps``: most solvers never get
    another, so it drops each map after use. Threads may race here as in ``Analysis``.
    """

    def __init__(
        self,
        analysis: Analysis,
        maps: Maps | None,
        dtype: DType,
        options: Options,
        arrays: dict[Plan, Array],
        scaling: Scaling = UNSCALED,
        unrounded: HostArray | None = None,
    ) -> None:
        self.analysis, self._maps, self.dtype, self.options = analysis, maps, dtype, options
        self._arrays, self._unrounded = arrays, unrounded
        # By direction. A transpose that is rounded apart gets its own when it is first used.
        self._scalings = {False: scaling, True: scaling} if unrounded is None else {False: scaling}
        self._underflows = self._subnormals = 0  # The most in either direction.

    @classmethod
    def from_triangle(
        cls,
        analysis: Analysis,
        maps: Maps | None,
        triangle: Triangle,
        options: Options,
        with_transpose: bool = False,
    ) -> "Values":
        """Round a triangle on the host, whose data they may keep, for the first plan."""
        rounded = round_triangle(triangle, options)
        scaling = rounded.scaling.moved(analysis.backend.persistent)
        unrounded = triangle.data if rounded.is_lossy else None
        values = cls(analysis, maps, triangle.dtype, options, {}, scaling, unrounded)
        values._add(*analysis.first, rounded)
        if with_transpose:
            rounded = values._round(transpose=True) if rounded.is_lossy else rounded
            values._add(*analysis.plan(transpose=True), rounded)
        return values

    def _round(self, transpose: bool) -> Rounded:
        """Round the unrounded data again, and keep the scaling of that direction."""
        rounded = round_triangle(self.triangle, self.options, transpose)
        if transpose not in self._scalings:
            self._scalings[transpose] = rounded.scaling.moved(self.analysis.backend.persistent)
        return rounded

    def _add(self, plan: Plan, target: Target, rounded: Rounded) -> None:
        """Give a plan values that were rounded on the host."""
        maps = self._maps or Maps(self.analysis)
        array = maps.from_pattern.gather(HOST, rounded.data, target, rounded.data.dtype)
        self._underflows = max(self._underflows, rounded.underflows)
        self._subnormals = max(self._subnormals, rounded.subnormals)
        self._arrays.setdefault(plan, self.analysis.backend.persistent(array))

    def _download(self, target: Target, dtype: DType) -> HostArray:
        """The first plan's values in another order, on the host."""
        with self.analysis.backend.setup_stream():
            first = to_host(self._arrays[self.analysis.first[0]])
        return Maps(self.analysis).from_first.gather(HOST, first, target, dtype)

    def _from_first(self, target: Target) -> Array:
        """The first plan's values in another order, in the back end's memory."""
        backend, first = self.analysis.backend, self._arrays[self.analysis.first[0]]
        if not self._maps:
            # By way of the host, since to free a map on a GPU would wait for the caller's work.
            return backend.persistent(self._download(target, first.dtype))
        with backend.setup_stream():
            return self._maps.from_first.gather(backend, first, target, first.dtype, True)

    def bind(self, transpose: bool, conjugate: bool, b: Layout, x: Layout) -> Solve:
        """Return the solve for arrays that lie so. Its plan gets values when it is first used."""
        call = Call(self.options.route(self.dtype, b.dtype), conjugate, b, x)
        plan, target = self.analysis.plan(transpose, call.k)
        if plan not in self._arrays:
            if self._unrounded is None:
                self._arrays.setdefault(plan, self._from_first(target))
            else:
                self._add(plan, target, self._round(transpose))
        array = self._arrays[plan]
        return partial(plan.bind(Layout.of(array), self._scalings[transpose], call), array)

    @property
    def triangle(self) -> Triangle:
        """The triangle on the host, before rounding. Never write to it."""
        if (data := self._unrounded) is None:
            with self.analysis.backend.active():
                data = self._download(PATTERN_ORDER, working_dtype(self.dtype))
        return Triangle(self.analysis.sparsity, data, self.dtype)

    @property
    def info(self) -> dict[str, Any]:
        sparsity, precision = self.analysis.sparsity, self.options.precision
        first = self._arrays[plan := self.analysis.first[0]]
        # The sparsity, which a block on the CPU reads as it is, does not count.
        shared = set(map(id, arrays_in(sparsity)))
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
            "host_bytes": host_bytes(self),
        }
