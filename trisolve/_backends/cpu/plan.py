"""The CPU plan: building it, and running it.

A team of threads shares the tiles only on request. Filling x and fetching it from each other's
caches has cost more than the team gained, even where no tile waits for its neighbours.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._data.formats import DType, carrier
from ..._data.triangle import Triangle
from ...kernels.cpu import encode as layout
from ...kernels.cpu.jit import Array
from ...kernels.cpu.ordering import dependency_order, shortness, sorted_by
from ...kernels.cpu.planned import solve_vector
from ...kernels.cpu.team import COUNTERS
from .threads import share


@dataclass(frozen=True)
class CpuPlan:
    tiles: Array
    code: Array
    values: Array
    threads: int

    @classmethod
    def build(cls, triangle: Triangle, threads: int | None) -> "CpuPlan":
        n, pattern = triangle.n, (triangle.indptr, triangle.indices, triangle.lower)
        stage = np.empty(n, np.int32)
        tiles = np.zeros((n // layout.MIN_TILE + 2, layout.TILE_FIELDS), np.int64)
        tiles = tiles[: layout.cut_tiles(*pattern, stage, tiles) + 1].copy()
        order = sorted_by(dependency_order(n, triangle.lower), shortness(triangle.indptr))
        order = sorted_by(order, stage)
        code = np.empty(layout.CODE_PER_ENTRY * len(triangle.indices), np.uint32)
        layout.encode(*pattern, order, stage, tiles, code)
        code = code[: tiles[-1, layout.CODE]]
        code = code.astype(np.uint16 if code.max(initial=0) < 2**16 else np.uint32)
        return cls(tiles, code, np.empty(0), threads or 1).with_values(triangle)

    def with_values(self, triangle: Triangle) -> "CpuPlan":
        data = carrier(triangle.data)
        values = np.zeros(self.tiles[-1, layout.VALUES], data.dtype)
        layout.lay_out(
            triangle.indptr, triangle.indices, data, triangle.lower, self.tiles, self.code, values
        )
        return replace(self, values=values)

    @property
    def host_arrays(self) -> list[Array]:
        return [self.tiles, self.code, self.values]

    @property
    def info(self) -> dict[str, Any]:
        return {
            "tiles": len(self.tiles) - 1,
            "padded_entries": len(self.values),
            "value_bytes": self.values.nbytes,
            "bytes": sum(array.nbytes for array in self.host_arrays),
        }

    def solve(self, b: Array, dtype: DType) -> Array:
        if b.ndim == 2:
            return np.stack([self.solve(column.copy(), dtype) for column in b.T], axis=1)
        x = np.empty(b.shape, dtype)
        arguments = self.tiles, self.code, self.values, b, carrier(x)
        threads = min(self.threads, len(self.tiles) - 1)
        if threads > 1:
            team = np.zeros(COUNTERS, np.int64)
            share(lambda: solve_vector(*arguments, team), threads)
        else:
            solve_vector(*arguments, None)
        return x
