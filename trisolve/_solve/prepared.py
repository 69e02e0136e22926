"""The owner of a set of values: the state behind a solver and each factor of a preconditioner."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from .._backends.base import Backend, Plan, Scaling
from .._data.arrays import host_bytes, on_device, to_host
from .._data.options import Options
from .._data.triangle import Triangle
from .._data.validation import working_dtype
from .._types import DType
from .analysis import Analysis, Bound
from .gatherer import Gatherer
from .rounding import Rounded, round_transpose, round_triangle
from .sparse import SparseSolve

MOST_KINDS = 16  # The dtypes and widths of b for which the choice of a plan is remembered.


class PreparedTriangle:
    """A triangle's values, rounded and gathered for each plan of an analysis that gets used.

    ``data`` is its own. It is on the host and in the sparsity's order; or, if it needs no rounding,
    it may be the first plan's values. If there is no scaling either, ``held`` may bring those of
    any plans, in the back end's memory. ``dtype`` is that of the user's matrix. Call everything
    inside ``backend.active()``. Threads may race here as in ``Analysis``.
    """

    def __init__(
        self,
        gatherer: Gatherer,
        data: Any,
        dtype: DType,
        options: Options,
        held: Mapping[Plan, Any] = MappingProxyType({}),
    ) -> None:
        self.gatherer, self._data, self.dtype, self.options = gatherer, data, dtype, options
        self.analysis = gatherer.analysis
        self.sparsity, self.backend = self.analysis.sparsity, self.analysis.backend
        self._values: dict[Plan, Any] = {**held}
        self._scalings: dict[bool, Scaling] = {}  # This and the next two are by direction.
        self._sparse: dict[bool, SparseSolve] = {}
        self._losses: dict[bool, tuple[int, int]] = {}
        self._ready: dict[tuple[Any, ...], Bound] = {}
        if held:
            self._scalings = dict.fromkeys((False, True), Scaling())
            self._losses[False] = 0, 0
        self.plan = self.load(transpose=False, k=1)

    @classmethod
    def of(cls, triangle: Triangle, options: Options, backend: Backend) -> "PreparedTriangle":
        """With a new analysis."""
        gatherer = Gatherer(Analysis(triangle.sparsity, backend))
        return cls(gatherer, triangle.data, triangle.dtype, options)

    @property
    def triangle(self) -> Triangle:
        """On the host, and before rounding. It may be used outside ``active()``."""
        data = self._data
        if self.gatherer.origin is not None:
            data = self.gatherer.for_sparsity(to_host(data), working_dtype(self.dtype))
        return Triangle(self.sparsity, data, self.dtype)

    def _rounded(self, transpose: bool) -> Rounded:
        if self.gatherer.origin is not None:
            return Rounded(self._data)
        return (round_transpose if transpose else round_triangle)(self.triangle, self.options)

    def _scaling(self, rounded: Rounded) -> Scaling:
        weights = None
        if self.options.may_normalise:
            weights = self.gatherer.home(rounded.data).weights(self.gatherer.diagonal(rounded.data))
        return rounded.scaling(self.sparsity, weights, self.backend)

    def load(self, transpose: bool, k: int) -> Plan:
        """The plan for k right-hand sides, which gets its values here when it is first used."""
        plan = self.analysis.plan(transpose, k)
        if plan not in self._values:
            rounded = self._rounded(transpose)
            with self.backend.aside():
                if transpose not in self._scalings:
                    self._losses[transpose] = rounded.underflows, rounded.subnormals
                    self._scalings.setdefault(transpose, self._scaling(rounded))
                values = self.gatherer.for_plan(plan, rounded.data, rounded.data.dtype, True)
            values = values if on_device(values) else self.backend.persistent(values)
            self._values.setdefault(plan, values)
        return plan

    def result_dtype(self, b: DType) -> DType:
        return self.options.route(self.dtype, b).result

    def solve(self, transpose: bool, conjugate: bool, b: Any, out: Any = None) -> Any:
        key = transpose, b.dtype, b.size
        if (solve := self._ready.get(key)) is None:
            if len(self._ready) >= MOST_KINDS:
                self._ready.clear()
            route = self.options.route(self.dtype, b.dtype)
            plan = self.load(transpose, b.size // len(b) << route.split)
            solve = self.analysis.bound(plan, self._values[plan], self._scalings[transpose], route)
            self._ready[key] = solve
        return solve(b, conjugate, out)

    def solve_sparse(self, transpose: bool, conjugate: bool, b: Any, dtype: DType) -> Any:
        """For ``as_sparse_columns``. It works on the host, so it needs no ``active()``."""
        if transpose not in self._sparse:
            self._sparse.setdefault(transpose, SparseSolve(self.triangle, self.options, transpose))
        return self._sparse[transpose].solve(b, self.options.route(self.dtype, dtype), conjugate)

    def bare_kernel(self, transpose: bool, conjugate: bool, b: DType) -> Any:
        """``Plan.kernel``, if that is all of a solve for one vector of this dtype; else None."""
        route = self.options.route(self.dtype, b)
        if not route.plain or route.x != b or (conjugate and b.kind == "c"):
            return None
        plan = self.load(transpose, 1)
        extras = *self._scalings[transpose][:2], self.sparsity.order
        return plan.kernel(self._values[plan]) if all(extra is None for extra in extras) else None

    def _read_by_solves(self) -> list[Any]:
        plans = [[*plan.arrays, values] for plan, values in self._values.copy().items()]
        parts = *plans, *self._scalings.copy().values()
        return [array for part in parts for array in part if array is not None]

    @property
    def arrays(self) -> list[Any]:
        """Among them is every NumPy array that this holds."""
        own = self._data, *self._read_by_solves(), *self.gatherer.arrays, *self.analysis.arrays
        return [*own, *(array for solve in self._sparse.copy().values() for array in solve.arrays)]

    @property
    def info(self) -> dict[str, Any]:
        sparsity, precision = self.sparsity, self.options.precision
        underflows, subnormals = map(max, zip(*self._losses.copy().values(), strict=True))
        # A block on the CPU reads the triangle itself, which does not count.
        own = {*map(id, self.sparsity.arrays), None if self.gatherer.origin else id(self._data)}
        return {
            "device": self.backend.name,
            "lower": sparsity.lower,
            "reordered": sparsity.order is not None,
            "rows": sparsity.n,
            "nonzeros": sparsity.nnz,
            "storage": self.options.storage_for(self.dtype).name,
            "precision": None if precision is None else precision.name,
            "scaled": self._scalings[False].rows is not None,
            "underflows": underflows,
            "subnormals": subnormals,
            **self.plan.info,
            "padded_entries": self._values[self.plan].size,
            "value_bytes": self._values[self.plan].nbytes,
            "bytes": sum(array.nbytes for array in self._read_by_solves() if id(array) not in own),
            "host_bytes": host_bytes(self.arrays),
        }
