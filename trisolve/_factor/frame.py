"""The permutations and the scaling that lie between A and the matrix that is factorised."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp

from .._data.arrays import on_device
from .._data.sparsity import Permutation, rows_of
from .._types import Array, HostArray

Sides: TypeAlias = tuple[HostArray, HostArray]  # An array for A's rows, and one for its columns.


class Frame(NamedTuple):
    """The factors are those of (diag(r) A diag(c))[rows][:, columns], for ``scales`` (r, c).

    Two sides that are equal are one object. All of it lies on the host, but for an order alone,
    which a GPU may hold with the factors' positions.
    """

    orders: tuple[Permutation, Permutation] | None = None  # Their ranks are perm_r and perm_c.
    scales: Sides | None = None

    @classmethod
    def of(cls, orders: Sides | HostArray | None, scales: Sides | None = None) -> "Frame":
        """``orders`` is the rows and the columns, or one order for both."""
        if scales and np.array_equal(*scales):
            scales = scales[0], scales[0]
        if orders is None:
            return cls(None, scales)
        rows, columns = orders if isinstance(orders, tuple) else (orders, orders)
        first, same = Permutation.of(rows), np.array_equal(rows, columns)
        return cls((first, first if same else Permutation.of(columns)), scales)

    def moved(self, move: Callable[[Array], Array]) -> "Frame":
        """With an order that lies on a GPU moved."""
        if not (self.orders and on_device(self.orders[0].order)):
            return self
        return Frame((order := self.orders[0].along(move), order))

    @property
    def is_symmetric(self) -> bool:
        return all(sides[0] is sides[1] for sides in self if sides)

    def row_of_a(self, row: int) -> int:
        return int(self.orders[0].order[row]) if self.orders else row

    def scales_in_order(self, side: int) -> HostArray:
        """r for side 0 and c for side 1, in the factors' order."""
        assert self.scales
        return self.scales[side][self.orders[side].order] if self.orders else self.scales[side]

    def unscaled(self, factor: sp.csr_array, side: int) -> sp.csr_array:
        """A's own factor, from the scaled matrix's: L for side 0, and U for side 1."""
        if self.scales is None:
            return factor
        data = factor.data / self.scales_in_order(side)[factor.indices if side else rows_of(factor)]
        return sp.csr_array((data, factor.indices, factor.indptr), shape=factor.shape)
