"""What a few passes over a matrix show of it, on the device where it lies."""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from .._backends.boxes import sample_of, strides_in
from .._data.arrays import array_module, like, on_device, to_host
from .._data.formats import FLOAT64, promote
from .._data.indexing import inverted
from .._data.maps import EntryMap, located
from .._refine.tolerance import Equations
from .._solve.reading import Source
from .._types import Array, HostArray

_EVEN = 100  # Rows that differ more in size have jumps or hubs, where ``modified`` does harm.
_OUTLET = 0.01  # The share of its size that a row adds up to, where a flow leaves.
_SLACK = 1e-4  # How far a row may fall short of dominance, as a share of its size.


def _distances(matrix: Source | sp.csr_array, order: HostArray | None = None) -> HostArray:
    """Those of a sample of the entries from the diagonal, as they are or in this order."""
    offsets = like(matrix.indices, np.sort(sample_of(len(matrix.indices))))
    rows = array_module(offsets).searchsorted(matrix.indptr, offsets, "right") - 1
    ends = np.array([to_host(rows), to_host(matrix.indices.take(offsets))])
    return abs(np.subtract(*(ends if order is None else inverted(order)[ends])))


def band_of(matrix: Source | sp.csr_array, order: HostArray | None = None) -> float:
    """How far from the diagonal the outer quarter of the other entries begins."""
    distances = np.sort(_distances(matrix, order))
    distances = distances[distances > 0]
    return float(distances[3 * len(distances) // 4]) if distances.size else 1.0


def is_local(matrix: Source | sp.csr_array) -> bool:
    """Whether the numbering is as local as that of a cubic grid, and so can stay."""
    return bool(band_of(matrix) <= 2 * (len(matrix.indptr) - 1) ** (2 / 3))


def diagonal_of(A: Equations) -> Array:
    """In double precision. An empty row counts as having its size there, so that M is regular."""
    source, xp = A.source, array_module(A.sizes)
    wide = promote(source.data.dtype, FLOAT64)
    if not source.data.size:
        found = xp.zeros(len(A.sizes), wide)
    elif on_device(source.data):
        rows = xp.arange(len(A.sizes), dtype=np.int32)
        found = A.backend.gather(source.data, EntryMap(*located(source, (rows, rows))), wide)
    else:
        found = source.to_scipy().diagonal().astype(wide, copy=False)
    if A.is_empty is None:
        return found
    return xp.where(A.is_empty, xp.copysign(A.sizes, found.real.sum()), found)


class Traits(NamedTuple):
    sign: int  # 1 or -1, if A is Hermitian and may be definite with that sign; else 0.
    has_zero: bool  # On its diagonal.
    coupling: float  # The most that the rest of a row adds up to, over its diagonal.
    is_floating: bool  # Whether each row adds up to zero, so that A is singular.
    # Whether it is dominant with even rows, and its couplings oppose its diagonal, as upwind too.
    is_diffusion: bool
    dimensions: int  # On a GPU: 2 or 3 for a grid that is numbered line by line; else 0.

    @classmethod
    def of(cls, A: Equations, diagonal: Array) -> "Traits":
        xp, eps = array_module(diagonal), float(np.finfo(A.source.data.dtype).eps)
        sums = -A.negated_product(xp.ones_like(diagonal), A.source.data.dtype)
        shares, own = sums / A.sizes, diagonal / A.sizes
        sign = xp.copysign(1.0, own.real[:1])
        figures = (
            sign.sum(),
            (sign * own.real).min(),
            abs(own).min(),
            abs(shares).max(),
            (sign * sums.real).sum() / A.sizes.sum(),
            (sign * (shares.real - 2 * own.real)).max(),  # -1, if no coupling has the sign.
        )
        sign, least, weakest, imbalance, total, allied = xp.stack(figures).tolist()
        is_definite = A.is_hermitian and least > 0 and total > -64 * eps
        # A flow that goes round and never leaves is harder for modified factors than for others.
        is_open = is_definite or (imbalance > _OUTLET and total > _SLACK)
        is_diffusion = is_open and least > 0.5 - _SLACK and allied < _SLACK - 1
        coupling = 1 / weakest - 1 if weakest else math.inf
        facts = not weakest, coupling, imbalance <= 64 * eps, is_diffusion and A.spread <= _EVEN
        strides = len(strides_in(_distances(A.source))) if on_device(diagonal) else 0
        return cls(int(sign) * is_definite, *facts, strides and strides + 1)

    @property
    def is_dominant(self) -> bool:
        return self.coupling < 1 + _SLACK

    @property
    def most_steps(self) -> float:
        """Those that the diagonal needs for eight digits, by Gershgorin's discs."""
        if not 0 < self.coupling < 1:
            return math.inf if self.coupling >= 1 else 1
        rate = self.coupling / (1 + math.sqrt(1 - self.coupling**2) * abs(self.sign))
        return math.log(1e-8) / math.log(rate)
