"""The scaling and the permutations that lie between A and the matrix that was factorised."""

from typing import NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp

from .._backends.base import Backend
from .._data.indexing import inverted
from .._data.sparsity import Permutation, rows_of
from .._solve.stages import Permute, Scale, Stage
from .._types import HostArray

Sides: TypeAlias = tuple[HostArray, HostArray]  # An array for A's rows, and one for its columns.


def _shared(sides: Sides | None) -> Sides | None:
    return (sides[0],) * 2 if sides and np.array_equal(*sides) else sides


class Frame(NamedTuple):
    """Entry (i, j) of A, times scales[0][i] scales[1][j], is at (orders[0][i], orders[1][j]).

    So ``orders`` is SuperLU's ``perm_r`` and ``perm_c``. Equal sides are one array, on the host.
    """

    orders: Sides | None = None
    scales: Sides | None = None

    @classmethod
    def of(cls, orders: Sides | None, scales: Sides | None = None) -> "Frame":
        return cls(_shared(orders), _shared(scales))

    @property
    def is_symmetric(self) -> bool:
        return all(sides[0] is sides[1] for sides in self if sides)

    def folded_order(self, backend: Backend) -> Permutation | None:
        """The permutation that the plans follow, if they can."""
        if self.orders and self.orders[0] is self.orders[1] and backend.folds_order:
            return Permutation.of(self.orders[0]).inverse
        return None

    def permutes(self, backend: Backend) -> tuple[list[Stage], list[Stage]]:
        """The stages that take b to the factors' order, and x back from it."""
        if self.orders is None:
            return [], []
        rows, columns = self.orders
        into = Permute.of(backend, Permutation.of(rows).inverse)
        if rows is columns:
            return [into], [into.flipped(True, False)]
        return [into], [Permute.of(backend, Permutation.of(columns))]

    def stages(self, backend: Backend, is_folded: bool) -> tuple[list[Stage], list[Stage]]:
        """All the stages before the solves, and after them."""
        before, after = ([], []) if is_folded else self.permutes(backend)
        if self.scales is None:
            return before, after
        rows, columns = self.scales
        first = Scale.of(backend, rows)
        return [first, *before], [*after, first if rows is columns else Scale.of(backend, columns)]

    def unscaled(self, factor: sp.csr_array, side: int) -> sp.csr_array:
        """A's own factor, from the scaled matrix's: L for side 0, and U for side 1."""
        if self.scales is None:
            return factor
        scales = self.scales[side]
        scales = scales[inverted(self.orders[side])] if self.orders else scales
        data = factor.data / scales[factor.indices if side else rows_of(factor)]
        return sp.csr_array((data, factor.indices, factor.indptr), shape=factor.shape)
