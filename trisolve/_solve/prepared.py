"""A triangle with its plans: the state behind a solver and each factor of a preconditioner."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from .._backends.base import Backend, Compressed, Plan, Scaling
from .._backends.pipeline import run
from .._data.arrays import host_bytes
from .._data.formats import DType, Route
from .._data.options import Options
from .._data.triangle import Triangle
from .rounding import Rounded, round_transpose, round_triangle


class _Sweep(NamedTuple):
    """What a solve in one direction needs."""

    plan: Plan
    scaling: Scaling
    losses: dict[str, int]


class PreparedTriangle:
    """Call everything inside ``backend.active()``."""

    triangle: Triangle

    def __init__(
        self,
        triangle: Triangle,
        options: Options,
        backend: Backend,
        model: "PreparedTriangle | None" = None,
    ) -> None:
        """Plan the solve with the triangle, reusing the analyses of a model of the same pattern."""
        known = {}
        if model is not None and model.triangle.same_pattern(triangle):
            triangle = replace(model.triangle, data=triangle.data, dtype=triangle.dtype)
            known = model._sweeps.copy()
        self.triangle, self.options, self.backend = triangle, options, backend
        self._sweeps: dict[bool, _Sweep] = {}
        self._rows: dict[bool, Compressed] = {}  # For blocks that the back end does not plan.
        self._most_planned = backend.planned_columns * triangle.n  # Entries of b.
        self._routes: dict[DType, Route] = {}  # By b's dtype.
        for transpose in {False, *known}:
            self._sweeps[transpose] = self._build(transpose, known.get(transpose))

    def _rounded(self, transpose: bool) -> Rounded:
        return (round_transpose if transpose else round_triangle)(self.triangle, self.options)

    def _build(self, transpose: bool, model: _Sweep | None) -> _Sweep:
        rounded = self._rounded(transpose)
        analyse = self.backend.plan if model is None else model.plan.with_values
        scaling = rounded.scaling(self.options, self.backend)
        losses = {"underflows": rounded.underflows, "subnormals": rounded.subnormals}
        return _Sweep(analyse(rounded.triangle), scaling, losses)

    def sweep(self, transpose: bool) -> _Sweep:
        """The transpose is planned on first use.

        Threads that race here each build the same plan and one is kept. A lock would be left held
        in a child that is forked meanwhile.
        """
        if transpose not in self._sweeps:
            self._sweeps.setdefault(transpose, self._build(transpose, None))
        return self._sweeps[transpose]

    def result_dtype(self, b: DType) -> DType:
        return self.options.route(self.triangle.dtype, b).result

    def solve(self, b: Any, transpose: bool, conjugate: bool) -> Any:
        plan, scaling, _ = self._sweeps.get(transpose) or self.sweep(transpose)
        if (route := self._routes.get(b.dtype)) is None:
            route = self._routes[b.dtype] = self.options.route(self.triangle.dtype, b.dtype)
        if b.size << route.split <= self._most_planned:
            return self.backend.solve(plan, scaling, route, b, conjugate)
        if transpose not in self._rows:
            self._rows[transpose] = Compressed.of(self._rounded(transpose).triangle)
        core = partial(self.backend.direct, self._rows[transpose])
        return run(self.backend, core, scaling, route, b, conjugate)

    @property
    def arrays(self) -> list[Any]:
        """Among them is every NumPy array that this holds."""
        found = [*self.triangle.arrays]
        for plan, scaling, _ in list(self._sweeps.values()):
            found += *plan.host_arrays, *scaling
        return found + [array for rows in list(self._rows.values()) for array in rows[:3]]

    @property
    def info(self) -> dict[str, Any]:
        sweeps, precision = list(self._sweeps.values()), self.options.precision
        held = [sweep.plan.info["bytes"] + sweep.scaling.nbytes for sweep in sweeps]
        for rows in list(self._rows.values()):
            pairs = zip(rows[:3], self.triangle.arrays, strict=True)
            held += [array.nbytes for array, host in pairs if array is not host]
        return {
            "device": self.backend.name,
            "lower": self.triangle.lower,
            "rows": self.triangle.n,
            "nonzeros": len(self.triangle.indices),
            "storage": self.options.storage_for(self.triangle.dtype).name,
            "precision": None if precision is None else precision.name,
            "scaled": self._sweeps[False].scaling.rows is not None,
            **{key: max(sweep.losses[key] for sweep in sweeps) for key in sweeps[0].losses},
            **self._sweeps[False].plan.info,
            "bytes": sum(held),
            "host_bytes": host_bytes(self.arrays),
        }
