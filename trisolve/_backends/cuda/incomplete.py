"""The order in which ``incomplete.cu`` takes the entries of two factors, and its launch."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..._data.arrays import device_of, like
from ..._data.formats import FLOAT64, promote
from ..._data.indexing import inverted, stable_order, starts_of, taken
from ..._data.sparsity import Sparsity
from ..._types import Array, DeviceArray
from .answers import UNTOUCHED, Flags
from .planner.layout import CACHE_LINE
from .runtime import find_gpu
from .source import KernelSpec


class Schedule(NamedTuple):
    order: DeviceArray  # The rows by their level in L.
    starts: DeviceArray  # By place in that order: the entries of all earlier rows.
    columns: Sparsity | None  # The transpose of U; None if that is L.
    offsets: DeviceArray  # For each entry of that, its offset in U.

    @classmethod
    def of(
        cls, lower: Sparsity, upper: Sparsity, flip: DeviceArray | None, levels: Array
    ) -> "Schedule":
        """With ``flip``, which leads from U's entries to L's, only U is computed."""
        lengths = upper.indptr[1:] - upper.indptr[:-1]
        if flip is None:
            lengths += lower.indptr[1:] - lower.indptr[:-1] - 1
        order = stable_order(like(lengths, levels))
        columns = upper.transposed() if flip is None else (None, inverted(flip))
        return cls(order, starts_of(taken(lengths, order)), *columns)

    def moved(self, move: Callable[[Array], Array]) -> "Schedule":
        columns = self.columns and self.columns.moved(move)
        return Schedule(move(self.order), move(self.starts), columns, move(self.offsets))


class Factor(NamedTuple):
    """A triangle's part in a factorisation; see ``kernels.cpu.incomplete``."""

    sparsity: Sparsity
    sources: DeviceArray
    slots: DeviceArray
    result: DeviceArray


class Verdict(NamedTuple):
    """A row is -1 if there is none."""

    breakdown: int  # The first row that breaks down.
    is_finite: bool  # Whether that row's entries are.
    out_of_range: int  # The first row of L, or else of U, that the results' dtype cannot hold.
    doubt: bool  # Whether A may be other than Hermitian, finite, and positive on its diagonal.


def factorise(
    values: DeviceArray,
    factors: Sequence[Factor],
    flip: DeviceArray | None,
    schedule: Schedule,
    answers: Iterable[object],
    shift: float = 0.0,
    reading: tuple[bool, float] = (False, 0.0),
    floors: tuple[DeviceArray, DeviceArray] | None = None,
) -> Verdict:
    """Fill in L and U: Cholesky's if there is a ``flip``. Its one wait brings the answers too."""
    gpu, (lower, upper) = find_gpu(device_of(values)), factors
    triangles = lower.sparsity, upper.sparsity, schedule.columns or lower.sparsity
    maps = lower.sources, upper.sources, lower.slots, upper.slots, schedule.offsets, flip
    index = np.result_type(*(array.dtype for array in maps if array is not None))
    number, n = promote(values.dtype, FLOAT64), lower.sparsity.n
    scratch = gpu.all_ones(CACHE_LINE + upper.sparsity.nnz * number.itemsize, np.uint8)
    polled = gpu.all_ones(lower.sparsity.nnz, number) if flip is None else None
    flags = Flags(gpu, 3)
    gpu.launch(
        KernelSpec("incomplete", values.dtype, number),
        "factorise",
        upper.sparsity.nnz + lower.sparsity.nnz * (flip is None),
        values,
        *(array for triangle in triangles for array in (triangle.indptr, triangle.indices)),
        *(schedule.order, schedule.starts),
        *(array if array is None else array.astype(index, copy=False) for array in maps),
        *(int(index.itemsize == 8), lower.result, upper.result, scratch, polled, flags.array),
        *(floors or (None, None)),
        *(n, 1.0 + shift, int(reading[0]), reading[1]),
    )
    broken, too_large, doubt = flags.read(answers)
    return Verdict(
        -1 if broken == UNTOUCHED else broken >> 1,
        bool(broken & 1),
        -1 if too_large == UNTOUCHED else too_large % 2**30,
        doubt == 0,
    )
