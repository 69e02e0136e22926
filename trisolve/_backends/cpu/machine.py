"""A Krylov method on the CPU: the calls of ``kernels/cpu/krylov.py`` and ``measures.py``.

A small system runs in one call of the kernel, M included. A large one returns to Python after each
pass, to share the next among threads.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial

import numpy as np

from ..._data.arrays import packed
from ..._data.formats import FLOAT64, promote
from ..._types import DType, HostArray
from ...kernels.cpu import instructions as op
from ...kernels.cpu.calls import NO_CALLS
from ...kernels.cpu.krylov import BLOCK, CHUNK, run_passes
from ...kernels.cpu.lanes import WIDTH
from ...kernels.cpu.measures import PART, measure, survey
from ...kernels.cpu.sliced import fill_slices
from ..machine import Application, Figures, Norms, Survey, folded
from ..program import Code
from .pacing import Pacers
from .threads import in_ranges, threads_that_pay

# Filling the slices costs what 4 to 12 products with them save. A solve that needs more than these
# few has no exact M, and mostly takes dozens.
SLICES_PAY = 3
RUN_ENTRIES = 10**8  # The most that one run multiplies, so that Ctrl-C is answered.
VECTORS_PER_ENTRY = 4  # Streaming so many numbers of a vector takes about as long as one entry.
_CACHE_LINE = 64
_NO_TABLE, _NO_CODE = np.empty((0, 2), np.int64), np.empty(0, np.int32)


def _aligned(size: int, dtype: DType, make: Callable[..., HostArray] = np.empty) -> HostArray:
    """An array that begins on a cache line."""
    room = make(size * dtype.itemsize + _CACHE_LINE, np.uint8)
    start = -room.ctypes.data % _CACHE_LINE
    return room[start : start + size * dtype.itemsize].view(dtype)


class CpuMatrix:
    """The ``WholeMatrix`` of the host. It is cut into slices once enough products are asked for."""

    def __init__(
        self, threads: int | None, indptr: HostArray, indices: HostArray, values: HostArray
    ) -> None:
        self.n, self.dtype, self.entries = len(indptr) - 1, values.dtype, len(values)
        self._csr = packed(indptr, np.dtype(np.int64)), packed(indices, _NO_CODE.dtype), values
        self._sliced = *self._csr, _NO_TABLE, _NO_CODE, values[:0]
        self._threads, self._pacers, self._products = threads, Pacers(), 0

    def for_products(self, count: int) -> tuple[HostArray, ...]:
        """The matrix as the kernel takes it, for so many more products."""
        before, self._products = self._products, self._products + count
        if before <= SLICES_PAY < self._products:
            table = np.empty((-(-self.n // WIDTH) + 1, 2), np.int64)
            _, room = fill_slices((*self._csr, table, *self._sliced[4:]))
            code, values = np.empty(room, np.int32), _aligned(room, self.dtype)
            used, _ = fill_slices((*self._csr, table, code, values))
            self._sliced = *self._csr, table, code[:used], values
        return self._sliced

    def threads(self, entries: int) -> int:
        """The most that may share so much work."""
        wanted = threads_that_pay(entries)
        return self._threads if self._threads and (wanted > 1 or self._threads == 1) else wanted

    def share(
        self, work: Callable[[int, int], object], count: int, entries: int, kind: Hashable
    ) -> None:
        """Run ``work(first, stop)`` on ranges that cover so many independent parts."""
        if self._threads:
            in_ranges(work, count, self.threads(entries))
        else:
            self._pacers.run(kind, partial(in_ranges, work, count), self.threads(entries))

    def _figures(self, kind: type[Figures], kernel: Callable[..., None], *given: object) -> Figures:
        table = np.empty((-(-self.n // PART), len(kind._fields)))
        self.share(partial(kernel, self._csr, *given, table), len(table), 2 * self.entries, kernel)
        return folded(kind, table)

    def survey(self) -> tuple[HostArray, Survey]:
        return (sizes := np.empty(self.n)), self._figures(Survey, survey, sizes)

    def measure(
        self, sizes: HostArray, x: HostArray, b: HostArray, units: tuple[float, float]
    ) -> tuple[HostArray, Norms]:
        return (r := np.empty_like(b)), self._figures(Norms, measure, sizes, x, b, units, r)

    def machine(self, code: Code, M: Application | None) -> "CpuMachine":
        return CpuMachine(self, code, M)


@lru_cache(maxsize=64)
def _costs(code: Code) -> tuple[list[int], list[int], int]:
    """For each pass, its products and the vectors that it streams; and the most of those."""
    operations, counts = code.instructions[:, [op.OPERATION, op.COUNT]].T
    streams = np.where(operations < op.DOT, counts + 2, operations == op.DOT)
    products, vectors = (
        np.diff(np.r_[0, own.cumsum()][code.passes[:, [op.UPDATES, op.END]]])[:, 0].tolist()
        for own in (operations == op.MULTIPLY, streams)
    )
    return products, vectors, max(vectors)


class CpuMachine:
    """The ``Machine`` of the host."""

    def __init__(self, matrix: CpuMatrix, code: Code, M: Application | None) -> None:
        self._matrix, self._code, self._M, n = matrix, code, M, matrix.n
        # The odd lines keep the vectors from falling on the same sets of the caches.
        stride = -(-n // BLOCK) * BLOCK + 3 * BLOCK // 2
        # The padding must be zero. This way, the pages of a vector that is not used stay untouched.
        self._vectors = _aligned((code.vectors + 1) * stride, matrix.dtype, np.zeros)
        self._vectors = self._vectors.reshape(-1, stride)
        self._scalars = np.zeros(code.scalars, promote(matrix.dtype, FLOAT64))
        self._chunks = 0, -(-n // CHUNK)
        partials = np.empty((self._chunks[1], code.most_dots), self._scalars.dtype)
        self._products, self._streams, most = _costs(code)
        is_alone = matrix.threads(self._entries(1, most)) == 1
        calls = M.calls if M else NO_CALLS
        self._is_whole = is_alone and calls is not None
        calls = np.asarray(calls) if self._is_whole else NO_CALLS
        self._state = code.instructions, calls, self._vectors, self._scalars, partials
        self.most_steps = min(RUN_ENTRIES // (matrix.entries + n) + 1, op.MOST_STEPS)

    def _entries(self, products: int, streams: int) -> int:
        return products * self._matrix.entries + streams * self._matrix.n // VECTORS_PER_ENTRY

    def vector(self, number: int) -> HostArray:
        return self._vectors[number, : self._matrix.n]

    def write(self, first: int, scalars: HostArray) -> None:
        self._scalars[first : first + len(scalars)] = scalars

    def read(self) -> HostArray:
        return self._scalars

    def run(self, section: Sequence[int], repeats: int = 1, goal: float = 0.0) -> None:
        (first, stop), self._scalars[: op.HISTORY] = section, 0
        matrix = self._matrix.for_products(repeats * sum(self._products[first:stop]))
        if self._is_whole:
            passes = self._code.passes[first:stop]
            run_passes(passes, repeats, goal, self._chunks, True, matrix, *self._state)
            return
        turns = self._turns(first, stop)
        for _ in range(repeats):
            for source, target, passes, entries in turns:
                if self._M and source != op.ABSENT:
                    self._M.apply(self.vector(source), self.vector(target))
                chunks = self._chunks
                if entries:
                    work = partial(self._part, passes, matrix)
                    self._matrix.share(work, chunks[1], entries, entries)
                    chunks = 0, 0
                if run_passes(passes, 1, goal, chunks, True, matrix, *self._state):
                    return

    def _part(self, passes: HostArray, matrix: tuple[HostArray, ...], *chunks: int) -> None:
        run_passes(passes, 1, 0.0, chunks, False, matrix, *self._state)

    def _turns(self, first: int, stop: int) -> list[tuple[int, int, HostArray, int]]:
        """For each call of the kernel: M's vectors; the passes; and their work, if it is shared."""
        passes, turns = self._code.passes, list[tuple[int, int, HostArray, int]]()
        for at, (source, target) in enumerate(passes[first:stop, :2].tolist(), first):
            entries = self._entries(self._products[at], self._streams[at])
            entries *= self._matrix.threads(entries) > 1
            if turns and source == op.ABSENT and not (entries or turns[-1][3]):
                source, target, earlier, _ = turns.pop()
                turns.append((source, target, passes[at - len(earlier) : at + 1], 0))
            else:
                turns.append((source, target, passes[at : at + 1], entries))
        return turns
