"""The order in which ``incomplete.cu`` takes the entries of two factors, and its launch."""

from typing import Any, NamedTuple

import numpy as np

from ..._data.arrays import like
from ..._data.formats import FLOAT64, promote
from ..._data.indexing import inverted, stable_order, starts_of, taken
from ..._data.sparsity import Sparsity
from ..._types import DeviceArray
from ..base import Task, Transposed, Verdict
from .answers import UNTOUCHED, Flags
from .planner.layout import CACHE_LINE
from .runtime import Gpu
from .source import KernelSpec


class Schedule(NamedTuple):
    order: DeviceArray  # The rows by their level in L.
    starts: DeviceArray  # By place in that order: the entries of all earlier rows.
    columns: Sparsity | None  # The transpose of U; None if that is L.
    offsets: DeviceArray  # For each entry of that, its offset in U.


def schedule(
    lower: Sparsity, upper: Sparsity, flip: DeviceArray | None, flipped: Transposed, plan: Any
) -> Schedule:
    """By the levels of L's plan. With a ``flip``, only U is computed."""
    lengths = upper.indptr[1:] - upper.indptr[:-1]
    if flip is None:
        lengths += lower.indptr[1:] - lower.indptr[:-1] - 1
    order = stable_order(like(lengths, plan.levels))
    transpose = flipped() if flip is None else (None, inverted(flip))
    return Schedule(order, starts_of(taken(lengths, order)), *transpose)


def factorise(gpu: Gpu, task: Task) -> Verdict:
    values, lower, upper, flip, schedule, *_ = task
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
        *(task.floors or (None, None)),
        *(n, 1.0 + task.shift, int(task.has_both), task.tolerance),
    )
    broken, too_large, doubt = flags.read(task.answers)
    return Verdict(
        -1 if broken == UNTOUCHED else broken >> 1,
        bool(broken & 1),
        -1 if too_large == UNTOUCHED else too_large % 2**30,
        doubt == 0,
    )
