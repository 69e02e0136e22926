"""A schedule on a GPU, and the launch of the planned kernel."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._data.formats import DType
from ..._data.triangle import Triangle
from .layout import THREADS
from .runtime import Gpu
from .schedule import Schedule
from .source import Unit

CLAIM_BYTES = 16  # sizeof(Claim) in sentinel.cuh.
_STAGED_BYTES = CLAIM_BYTES + 12 * THREADS  # sizeof(Staged) in planned.cu.


def column_groups(b: Any, dtype: DType) -> tuple[int, int, int]:
    """b's columns, log2 of how many a block takes at a time, and the number of such groups.

    A block takes up to 8, which keeps a tile's x within 32 KiB of shared memory; 4 of complex128.
    """
    k = b.size // len(b)
    log_columns = min((k - 1).bit_length(), 3 if dtype.itemsize <= 8 else 2)
    return k, log_columns, -(-k >> log_columns)


@dataclass(frozen=True)
class CudaPlan:
    gpu: Gpu
    schedule: Schedule
    pattern: tuple[Any, ...]  # Tiles, slices, rows and places.
    values: tuple[Any, ...] = ()  # The entries and the diagonal.

    @classmethod
    def build(cls, gpu: Gpu, triangle: Triangle, tiling: str | None) -> "CudaPlan":
        schedule = Schedule.of(triangle, tiling)
        arrays = schedule.tiles, schedule.slices, schedule.rows, schedule.places(triangle)
        return cls(gpu, schedule, tuple(map(gpu.keep, arrays))).with_values(triangle)

    def with_values(self, triangle: Triangle) -> "CudaPlan":
        return replace(self, values=tuple(map(self.gpu.keep, self.schedule.values(triangle))))

    @property
    def info(self) -> dict[str, Any]:
        return {
            "tiling": self.schedule.tiling,
            "levels": self.schedule.levels,
            "tiles": len(self.schedule.tiles) - 1,
            "padded_entries": sum(array.size for array in self.values),
            "value_bytes": sum(array.nbytes for array in self.values),
            "bytes": sum(array.nbytes for array in self.pattern + self.values),
        }

    def solve(self, b: Any, dtype: DType) -> Any:
        k, log_columns, groups = column_groups(b, dtype)
        tiles = len(self.schedule.tiles) - 1
        x = self.gpu.cupy.empty(b.shape, dtype)
        # The polled x and then the ticket, so that one memset prepares both.
        polled = self.gpu.filled(-(-x.nbytes // 8) + 1, np.uint64, 0xFF)
        self.gpu.launch(
            Unit("planned", self.values[0].dtype, dtype),
            min(min(self.schedule.blocks, tiles) * groups, self.gpu.resident_blocks),
            *(*self.pattern, *self.values, tiles),
            *(b, x, polled, polled.size - 1, k, log_columns),
            shared=_STAGED_BYTES + (THREADS * dtype.itemsize << log_columns),
        )
        return x
