"""The record of L and U."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from .._backends.choose import ops_for
from .._backends.cpu.incomplete import row_out_of_range
from .._data.arrays import like, to_host
from .._data.indexing import taken
from .._data.maps import EntryMap
from .._data.sparsity import Sparsity
from .._data.validation import working_dtype
from .._types import Array, DType
from .faults import out_of_range

Held = TypeVar("Held")
Other = TypeVar("Other")


class Report(NamedTuple):
    """What a factorisation met."""

    shift: float | None = None
    underflows: int = 0  # The entries that ``factor_precision`` left zero.
    replaced: int = 0  # The pivots that were tiny.
    instability: float | None = None  # Of an incomplete LU, once it has been applied.


class Factors(NamedTuple, Generic[Held]):
    """L and U: as arrays of values for a structure, as a user's triangles, or in their plans."""

    lower: Held
    upper: Held | None = None  # None stands for the adjoint of L.
    report: Report = Report()

    @property
    def parts(self) -> list[Held]:
        return [self.lower] if self.upper is None else [self.lower, self.upper]

    def each(self, change: Callable[[Held], Other]) -> "Factors[Other]":
        upper = None if self.upper is None else change(self.upper)
        return Factors(change(self.lower), upper, self.report)


def pivots_of(sparsity: Sparsity, data: Array, slots: Array | None = None) -> Array:
    """The diagonal of a factor whose entries lie at these slots, or else in their own order."""
    if slots is None:
        offsets = like(data, sparsity.diagonal_sources)
    else:
        offsets = taken(slots, sparsity.diagonal_offsets)
    return ops_for(data).gather(data, EntryMap(offsets), data.dtype)


@np.errstate(all="ignore")
def for_dtype(dtype: DType, factors: Factors[Array], layout: Any) -> Factors[Array]:
    """Round factors as for an A of this dtype, or raise. The layout is their structure or map."""
    dtype, ops = working_dtype(dtype), ops_for(factors.lower)
    factors = factors.each(lambda data: ops.packed(data, dtype))
    for sparsity, data in zip(layout.triangles, factors.parts, strict=False):
        if ops.has_nonfinite(data) or ops.has_zero(pivots_of(sparsity, data)):
            row = row_out_of_range(sparsity.on_host(), to_host(data))
            raise out_of_range(layout.frame.row_of_a(row), dtype)
    return factors
