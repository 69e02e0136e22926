"""The search for chains. It is sequential, so it runs on the host."""

from typing import NamedTuple

import numpy as np

from ...._data.sparsity import Sparsity
from ...._types import Array, HostArray
from ....kernels.cpu.intrinsics import word
from ....kernels.cpu.jit import kernel
from ....kernels.cpu.ordering import off_diagonal
from .layout import TILE_ENTRIES, WARP

LONGEST_CHAINED_ROW = TILE_ENTRIES // WARP  # So that any chain fits a tile.


class Chains(NamedTuple):
    """All are by row."""

    head: HostArray  # The first row of its chain.
    successor: HostArray  # The next, or -1.
    stage: HostArray
    outer: HostArray  # Its entries in the columns of other chains.


@kernel
def _search(
    indptr: Array,
    indices: Array,
    lower: bool,
    levels: Array,
    head: Array,
    successor: Array,
    stage: Array,
    outer: Array,
) -> None:
    """Append each row to the chain of its latest dependency, unless that would hold the chain up.

    So its other dependencies must come before the chain's head: in level, in stage, and in the
    order of their own heads, which thereby stays a dependency order.
    """
    n = head.size
    for turn in range(n):
        row = turn if lower else n - 1 - turn
        begin, end = off_diagonal(indptr, row, lower)
        level, latest, own_stage = word(levels, row), row, 0
        for at in range(begin, end):
            other = word(indices, at)
            own_stage = max(own_stage, word(stage, other) + 1)
            if word(levels, other) == level - 1:
                latest = other
        head[row], stage[row], successor[row] = row, own_stage, -1
        first = word(head, latest)
        longest = max(end - begin, word(outer, first))
        if latest == row or word(successor, latest) >= 0 or longest > LONGEST_CHAINED_ROW:
            continue
        links, joins = 0, level - word(levels, first) < WARP
        for at in range(begin, end):
            other = word(indices, at)
            if word(head, other) == first:
                links += 1
            elif (
                word(levels, other) >= word(levels, first)
                or word(stage, other) >= word(stage, first)
                or (word(head, other) < first) != lower
            ):
                joins = False
                break
        if joins:
            head[row], stage[row], successor[latest] = first, stage[first], row
            outer[row] -= links


def find_chains(sparsity: Sparsity, levels: HostArray) -> Chains:
    outer = sparsity.off_diagonal_counts()
    chains = Chains(np.empty_like(outer), np.empty_like(outer), np.empty_like(outer), outer)
    _search(*sparsity.csr, levels, *chains)
    return chains
