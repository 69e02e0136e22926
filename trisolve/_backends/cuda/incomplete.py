"""The order in which ``incomplete.cu`` takes the entries of two factors, and its launch."""

from typing import Any, NamedTuple

import numpy as np

from ..._data.arrays import like
from ..._data.formats import FLOAT64, promote
from ..._data.sparsity import Sparsity
from ..._types import DeviceArray
from ..base import Task, Transposed, Verdict
from .answers import Reply
from .positions import inverted, sorted_rows
from .runtime import Gpu
from .source import KernelSpec

_UNTOUCHED = 2**32 - 1


class Schedule(NamedTuple):
    order: DeviceArray  # The rows by their level in L.
    starts: DeviceArray  # By place in that order: the threads of all earlier rows.
    columns: Sparsity  # The transpose of U.
    offsets: DeviceArray  # For each entry of that, its offset in U.


def schedule(
    lower: Sparsity,
    upper: Sparsity,
    flip: DeviceArray | None,
    flipped: Transposed,
    plan: Any,
    is_modified: bool,
) -> Schedule:
    """By the levels of L's plan.

    Each entry of U has a thread. So has each of L but its diagonal, unless there is a ``flip``. A
    modification has one more for each entry of L.
    """
    is_lu = int(flip is None)
    lengths = upper.indptr, lower.indptr, is_lu + is_modified, -is_lu
    order, _, starts = sorted_rows(like(lower.indices, plan.levels), lengths)
    columns, offsets = flipped() if flip is None else (lower, inverted(flip))
    return Schedule(order, starts, columns, offsets)


def factorise(gpu: Gpu, task: Task) -> Verdict:
    values, lower, upper, flip, schedule, *_ = task
    triangles = lower.sparsity, upper.sparsity, schedule.columns
    maps = lower.sources, upper.sources, lower.slots, upper.slots, schedule.offsets, flip
    index = np.result_type(*(array.dtype for array in maps if array is not None))
    number, n = promote(values.dtype, FLOAT64), lower.sparsity.n
    is_modified, in_l = bool(task.modification), lower.sparsity.nnz
    sizes = upper.sparsity.nnz, in_l * (flip is None), in_l * is_modified
    ticket, verdict, *polled = gpu.each_all_ones(
        (1, np.uint64), (3, np.uint32), *((size, number) for size in sizes)
    )
    gpu.launch(
        KernelSpec("incomplete", values.dtype, number, modified=is_modified),
        "factorise",
        sum(sizes),
        values,
        *(array for triangle in triangles for array in (triangle.indptr, triangle.indices)),
        *(schedule.order, schedule.starts),
        *(array if array is None else array.astype(index, copy=False) for array in maps),
        *(int(index.itemsize == 8), lower.result, upper.result, ticket, verdict, *polled),
        *(task.floors or (None, None)),
        *(task.modification or (0.0, None, None)),
        *(n, 1.0 + task.shift, int(task.has_both), task.tolerance),
    )
    broken, too_large, doubt = Reply(verdict).read().tolist()
    return Verdict(
        -1 if broken == _UNTOUCHED else broken >> 1,
        bool(broken & 1),
        -1 if too_large == _UNTOUCHED else too_large % 2**30,
        doubt == 0,
    )
