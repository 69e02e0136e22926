"""The packed CPU plan: building it, and running it on as many threads as pay."""

import math
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ..._data.arrays import Layout
from ..._data.formats import carrier
from ..._data.indexing import index_dtype
from ..._data.sparsity import Permutation, Sparsity
from ..._types import DType, HostArray, Out
from ...kernels.cpu.calls import KernelCall
from ...kernels.cpu.elements import Width, width_of
from ...kernels.cpu.encode import CODE_PER_ENTRY, encode
from ...kernels.cpu.gather import ZERO
from ...kernels.cpu.ordering import dependency_order, sorted_by
from ...kernels.cpu.planned import solve_tiles
from ...kernels.cpu.sources import find_sources
from ...kernels.cpu.tickets import ALONE, DONE
from ...kernels.cpu.tiles import CODE, LINE_BITS, LINES, VALUES, list_lines
from ..base import Call, Plan, PlanSolve, Scaling
from ..passes import in_order, in_passes
from .cores import usable_cores
from .ops import HOST
from .pacing import Pacers
from .threads import share, threads_that_pay
from .tilings import Tiling

NAP = 50e-6  # Seconds that a thread sleeps when no tile has been ready for a while.
FEWEST_PREFETCHED = 1 << 17  # With fewer rows, b and x stay in the caches.


def _code(sparsity: Sparsity, order: HostArray, tiling: Tiling) -> HostArray:
    code = np.empty(CODE_PER_ENTRY * sparsity.nnz + len(tiling.tiles), np.uint32)
    encode(*sparsity.csr, order, tiling.stage, tiling.tiles, code)
    code = code[: tiling.tiles[-1, CODE]]
    return code.astype(np.uint16 if code.max(initial=0) < 2**16 else np.uint32)


def _lines(order: HostArray, tiles: HostArray) -> HostArray:
    if len(order) < FEWEST_PREFETCHED:
        return np.empty(0, order.dtype)
    lines = np.empty_like(order)
    list_lines(order, tiles, np.full((len(order) >> LINE_BITS) + 1, -1, np.int32), lines)
    return lines[: tiles[-1, LINES]].copy()


@dataclass(frozen=True, eq=False)
class PackedPlan(Plan):
    """Tiles of slices, as ``kernels/cpu/encode.py`` describes them."""

    tiles: HostArray
    lines: HostArray
    code: HostArray
    tickets: HostArray
    permutation: Permutation | None
    tiling: str
    parallelism: float
    most_threads: int
    chosen: bool  # Whether the user chose the threads, so that the machine sets them no limit.
    pacers: Pacers = field(default_factory=Pacers)

    @classmethod
    def build(cls, sparsity: Sparsity, tiling: Tiling, threads: int | None) -> "PackedPlan":
        shortness = np.maximum(254 - sparsity.off_diagonal_counts(), 0)  # Longer rows are alike.
        order = sorted_by(dependency_order(sparsity.n, sparsity.lower), shortness)
        order, parallelism = sorted_by(order, tiling.stage), tiling.parallelism
        arrays = tiling.tiles, _lines(order, tiling.tiles), _code(sparsity, order, tiling)
        most = threads_that_pay(sparsity.nnz, parallelism)
        most = min(threads, math.ceil(parallelism)) if threads else most
        threading = parallelism, most, bool(threads)
        return cls(*arrays, tiling.tickets(), sparsity.permutation, tiling.name, *threading)

    @property
    def entries(self) -> int:
        """How many values it reads, padding included."""
        return int(self.tiles[-1, VALUES])

    def sources(self, sparsity: Sparsity) -> HostArray:
        sources = np.full(self.entries, ZERO, sparsity.offset_dtype)
        find_sources(*sparsity.csr, self.tiles, self.code, (sources, None))
        return sources

    def slots(self, sparsity: Sparsity) -> HostArray:
        slots = np.empty(self.entries, index_dtype(self.entries))
        find_sources(*sparsity.csr, self.tiles, self.code, (slots, True))
        return slots

    @property
    def info(self) -> dict[str, Any]:
        return {
            "tiling": self.tiling,
            "tiles": len(self.tiles) - 1,
            "parallelism": self.parallelism,
            "threads": self.most_threads if self.chosen else min(self.most_threads, usable_cores()),
        }

    def _solve(self, arguments: tuple[HostArray | Width, ...], threads: int) -> None:
        if threads == 1:
            solve_tiles(self.tickets, ALONE, *arguments)
            return
        progress = np.zeros(DONE + len(self.tiles), np.int64)

        def take_tickets() -> None:
            while not solve_tiles(self.tickets, progress, *arguments):
                time.sleep(NAP)

        share(take_tickets, threads)

    def bind(self, values: Layout, scaling: Scaling, call: Call) -> PlanSolve:
        substitute = in_order(HOST, self.substitute, self.permutation)
        return in_passes(HOST, substitute, scaling, call.route, call.conjugate)

    def substitution(self, values: HostArray, b: HostArray, x: HostArray) -> KernelCall | None:
        if self.permutation or self.most_threads > 1:
            return None
        plan = self.tickets, ALONE, self.tiles, self.lines, self.code, carrier(values)
        return KernelCall(solve_tiles, (*plan, b, x, None), b, x)

    def substitute(
        self, values: HostArray, b: HostArray, dtype: DType, out: Out = None
    ) -> HostArray:
        x = np.empty(b.shape, dtype) if out is None else out
        vectors = b.ravel(), carrier(x).ravel(), width_of(b.shape)
        arguments = self.tiles, self.lines, self.code, carrier(values), *vectors
        if self.chosen or self.most_threads == 1:
            self._solve(arguments, self.most_threads)
        else:
            kind = values.dtype, dtype, b.shape
            self.pacers.run(kind, partial(self._solve, arguments), self.most_threads)
        return x
