"""Substitution for sparse columns: the memory around ``kernels/cpu/reach.py``."""

import numpy as np

from ..._data.arrays import grown
from ..._data.formats import carrier
from ..._data.sparsity import Sparsity
from ..._types import DType, HostArray
from ...kernels.cpu.reach import Csc, solve_reached

FIRST_ROOM = 1 << 12  # Entries of x. The room doubles whenever it is full.


class ReachPlan:
    """Solves with the triangle whose columns are the rows of ``columns``.

    Scratch arrays of n items are kept from call to call, so that no call has to clear them. Each
    caller takes its own, and one that is interrupted does not give them back.
    """

    def __init__(self, columns: Sparsity, data: HostArray) -> None:
        self._matrix = columns.indptr, columns.indices, carrier(data)
        self._n, self._lower = columns.n, not columns.lower
        self._spare: dict[DType, list[tuple[HostArray, HostArray, HostArray]]] = {}

    def substitute(self, b: Csc, dtype: DType) -> Csc:
        """Sorted x of that dtype, for a b in the arithmetic's that has no duplicates."""
        n, spare = self._n, self._spare.setdefault(b[2].dtype, [])
        try:
            scratch = spare.pop()
        except IndexError:
            scratch = np.zeros(n, b[2].dtype), np.zeros(n, bool), np.empty(n, np.int32)
        ends, room = np.zeros(len(b[0]), np.int64), max(FIRST_ROOM, len(b[1]))
        rows, x, done, count, waiting = np.empty(0, np.int32), np.empty(0, dtype), 0, 0, 0
        while done < len(ends) - 1:
            rows, x = grown(rows, count, room), grown(x, count, room)
            result, state = (ends[1:], rows, carrier(x)), (done, count, waiting)
            done, count, waiting = solve_reached(
                self._matrix, self._lower, b, scratch, *result, *state
            )
        spare.append(scratch)
        step, ends = (1, ends) if self._lower else (-1, count - ends[::-1])
        return ends, rows[:count][::step].copy(), x[:count][::step].copy()
