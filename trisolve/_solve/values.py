"""One set of a triangle's values: what a solver has, and each factor of a preconditioner."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from .._backends.base import Call, Plan, Scaling
from .._backends.cpu.ops import HOST
from .._data.arrays import Layout, on_device, to_host
from .._data.memory import arrays_in, host_bytes
from .._data.options import Options
from .._data.triangle import Triangle
from .._data.validation import working_dtype
from .._types import Array, DType, HostArray, Solve
from .analysis import PATTERN_ORDER, Analysis, Gatherer, Target
from .rounding import Rounded, round_triangle


class Values:
    """An array for each plan in use, and the unrounded data only where rounding lost something.

    The arrays are in the back end's memory, and one is always that of ``analysis.first``. ``dtype``
    is that of the user's matrix. Call everything but ``triangle`` and ``info`` inside
    ``backend.active()``. Threads may race here as in ``Analysis``.
    """

    def __init__(
        self,
        analysis: Analysis,
        dtype: DType,
        options: Options,
        arrays: dict[Plan, Array],
        scalings: dict[bool, Scaling],
        unrounded: HostArray | None = None,
    ) -> None:
        self.analysis, self.dtype, self.options = analysis, dtype, options
        self._arrays, self._unrounded = arrays, unrounded
        self._scalings = scalings  # For A and, once it is rounded, for its transpose.
        self._underflows = self._subnormals = 0  # The most in either.

    @classmethod
    def exact(
        cls,
        analysis: Analysis,
        dtype: DType,
        options: Options,
        arrays: dict[Plan, Array],
        weights: Array | None = None,
    ) -> "Values":
        """Take arrays that hold A as it is. ``weights`` are those of ``Scaling``."""
        scaling = Scaling(weights=weights)
        return cls(analysis, dtype, options, arrays, {False: scaling, True: scaling})

    @classmethod
    def rounded(
        cls,
        analysis: Analysis,
        data: HostArray,
        dtype: DType,
        options: Options,
        gatherer: Gatherer,
        transposes: Sequence[bool] = (False,),
    ) -> "Values":
        """Round data in the sparsity's order, which they may keep, for each direction's plan."""
        triangle = Triangle(analysis.sparsity, data, dtype)
        rounded = round_triangle(triangle, options)
        values = cls(analysis, dtype, options, {}, {}, data if rounded.is_lossy else None)
        for transpose in transposes:
            if transpose and rounded.is_lossy:
                rounded = round_triangle(triangle, options, transpose)
            values._add(transpose, *analysis.plan(transpose), rounded, gatherer)
        return values

    def _add(
        self, transpose: bool, plan: Plan, target: Target, rounded: Rounded, gatherer: Gatherer
    ) -> None:
        """Give a plan values that were rounded on the host."""
        upload, data = self.analysis.backend.persistent, rounded.data
        if transpose not in self._scalings:
            scaling = rounded.scaling.moved(upload)
            for direction in [transpose] if rounded.is_lossy else [False, True]:
                self._scalings.setdefault(direction, scaling)
            self._underflows = max(self._underflows, rounded.underflows)
            self._subnormals = max(self._subnormals, rounded.subnormals)
        self._arrays.setdefault(plan, upload(gatherer.gather(HOST, data, target, data.dtype)))

    def _plan_with_values(self, transpose: bool, k: int) -> Plan:
        """The plan for k right-hand sides. It gets its values when it is first used."""
        analysis, backend = self.analysis, self.analysis.backend
        plan, target = analysis.plan(transpose, k)
        if plan in self._arrays:
            return plan
        if self._unrounded is None:
            first = self._arrays[analysis.first[0]]
            with backend.setup_stream():
                array = analysis.from_first.gather(backend, first, target, first.dtype, True)
            self._arrays.setdefault(plan, array)
        else:
            rounded = round_triangle(self.triangle, self.options, transpose)
            self._add(transpose, plan, target, rounded, analysis.from_pattern)
        return plan

    def bind(self, transpose: bool, conjugate: bool, b: Layout, x: Layout) -> Solve:
        """Return the solve with these values, for arrays that lie so."""
        route = self.options.route(self.dtype, b.dtype)
        k = b.shape[-1] if len(b.shape) > 1 else 1
        plan = self._plan_with_values(transpose, k << route.split)
        array, call = self._arrays[plan], Call(route, conjugate, b, x)
        return partial(plan.bind(Layout.of(array), self._scalings[transpose], call), array)

    @property
    def triangle(self) -> Triangle:
        """The triangle on the host, before rounding. Never write to it."""
        sparsity, data = self.analysis.sparsity, self._unrounded
        if data is None:
            plan, target = self.analysis.first
            back = Gatherer.from_order_of(target, sparsity.nnz)  # Its map is not worth keeping.
            first, dtype = to_host(self._arrays[plan]), working_dtype(self.dtype)
            data = back.gather(HOST, first, PATTERN_ORDER, dtype)
        return Triangle(sparsity, data, self.dtype)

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
