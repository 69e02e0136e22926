"""The packed CPU plan: building it, and running it.

A team of threads shares the tiles only on request. Filling x and fetching it from each other's
caches has cost more than the team gained, even where no tile waits for its neighbours.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..._data.formats import DType, carrier
from ..._data.sparsity import Sparsity
from ...kernels.cpu import encode as layout
from ...kernels.cpu.gather import ZERO
from ...kernels.cpu.jit import Array
from ...kernels.cpu.ordering import dependency_order, shortness, sorted_by
from ...kernels.cpu.planned import solve_vector
from ...kernels.cpu.team import COUNTERS
from ..base import BarePlan
from .threads import share


@dataclass(frozen=True, eq=False)
class PackedPlan(BarePlan):
    tiles: Array
    code: Array
    threads: int

    @classmethod
    def build(cls, sparsity: Sparsity, threads: int | None) -> "PackedPlan":
        n, pattern = sparsity.n, (sparsity.indptr, sparsity.indices, sparsity.lower)
        stage = np.empty(n, np.int32)
        tiles = np.zeros((n // layout.MIN_TILE + 2, layout.TILE_FIELDS), np.int64)
        tiles = tiles[: layout.cut_tiles(*pattern, stage, tiles) + 1].copy()
        order = sorted_by(dependency_order(n, sparsity.lower), shortness(sparsity.indptr))
        order = sorted_by(order, stage)
        code = np.empty(layout.CODE_PER_ENTRY * len(sparsity.indices), np.uint32)
        layout.encode(*pattern, order, stage, tiles, code)
        code = code[: tiles[-1, layout.CODE]]
        code = code.astype(np.uint16 if code.max(initial=0) < 2**16 else np.uint32)
        return cls(tiles, code, threads or 1)

    def sources(self, sparsity: Sparsity) -> Array:
        sources = np.full(self.tiles[-1, layout.VALUES], ZERO, sparsity.offset_dtype)
        pattern = sparsity.indptr, sparsity.indices, sparsity.lower
        layout.find_sources(*pattern, self.tiles, self.code, sources)
        return sources

    @property
    def arrays(self) -> list[Any]:
        return [self.tiles, self.code]

    @property
    def info(self) -> dict[str, Any]:
        return {"tiles": len(self.tiles) - 1}

    def kernel(self, values: Array) -> Any:
        alone = self.threads == 1
        return partial(solve_vector, self.tiles, self.code, carrier(values)) if alone else None

    def substitute(self, values: Array, b: Array, dtype: DType, out: Any = None) -> Array:
        if b.ndim == 2 and b.shape[1] > 1:
            columns = [self.substitute(values, column.copy(), dtype) for column in b.T]
            return np.stack(columns, axis=1, out=out)
        x = np.empty(b.shape, dtype) if out is None else out
        plan, threads = (self.tiles, self.code, carrier(values)), self.threads
        if threads > 1 and len(self.tiles) > 2:
            b = b.copy() if out is b else b  # A team fills x with the sentinel first.
            arguments = *plan, b.ravel(), carrier(x).ravel(), np.zeros(COUNTERS, np.int64)
            share(lambda: solve_vector(*arguments), min(threads, len(self.tiles) - 1))
        else:
            solve_vector(*plan, b.ravel(), carrier(x).ravel(), None)
        return x
