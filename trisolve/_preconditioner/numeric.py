"""What every method takes and gives. Methods work on the host, on values in double precision."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from .._data.formats import limits
from .._data.sparsity import entry_at
from .._data.triangle import arrays_of
from .._types import DType, HostArray
from ..kernels.cpu import triangles
from ..kernels.cpu.digits import Digits
from .breakdown import BreakdownError
from .listing import Listing, ignored
from .recipe import Recipe


class Layout(NamedTuple):
    """Where a factor's values go in an array, whose other places are zeros."""

    places: HostArray
    padding: HostArray

    def new(self, dtype: DType) -> HostArray:
        array = np.empty(len(self.places) + len(self.padding), dtype)
        array[self.padding] = 0
        return array


class Source(NamedTuple):
    """A as canonical CSR, and the dtype that it was given in."""

    data: HostArray
    indices: HostArray
    indptr: HostArray
    dtype: DType

    def to_scipy(self) -> Any:
        return sp.csr_array(self[:3], shape=(len(self.indptr) - 1,) * 2)


class Task(NamedTuple):
    """One numeric step. ``values`` are A's in double precision, and perhaps scaled."""

    source: Source
    values: HostArray
    listing: Listing
    layouts: tuple[Layout, Layout]
    recipe: Recipe
    ones: HostArray | None = None  # What a vector of ones becomes where the columns are scaled.


class Result(NamedTuple):
    lower: HostArray
    upper: HostArray | None  # None where U is the adjoint of L, and the method does not form it.
    shift: float | None = None


@cache
def _digits(precision: DType | None) -> Digits | None:
    if precision is None:
        return None
    found = limits(precision)
    return float(found.eps), float(found.smallest_normal), float(found.max)


def kernel_arguments(task: Task) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The first five and the last two of both kernels of ``incomplete``; the results are fourth."""
    listing, recipe, dtype = task.listing, task.recipe, task.values.dtype
    lower, upper = (
        (part.indptr, part.indices, sources, layout.places)
        for part, sources, layout in zip(listing[:2], listing.sources, task.layouts, strict=True)
    )
    n, window = listing.lower.n, listing.window
    results = task.layouts[0].new(dtype), task.layouts[1].new(dtype)
    work = np.zeros(n, dtype), np.empty(min(window + n, len(upper[1])), dtype), window - 1
    modification = None
    if recipe.modified:
        ones = np.ones(n) if task.ones is None else task.ones
        modification = recipe.modified, ones, np.empty(n, dtype), np.full(n, -1, np.int32)
    return (task.values, lower, upper, results, work), (modification, _digits(recipe.precision))


def check_finite(matrix: Any, reads_lower: bool | None) -> None:
    wrong = ~np.isfinite(matrix.data)
    if reads_lower is not None:
        wrong &= ~ignored(matrix, reads_lower)
    if wrong.any():
        offset = int(wrong.argmax())
        raise ValueError(
            f"entry {entry_at(matrix, offset)} of A is {matrix.data[offset]}; "
            "replace it, since a factorisation needs finite entries"
        )


def out_of_range(row: int, dtype: DType) -> BreakdownError:
    return BreakdownError(
        f"row {row} of a factor leaves the range of {dtype}",
        "If A's entries lie near the ends of that range, scale them toward 1",
    )


def asymmetry(matrix: Any, allowance: HostArray) -> tuple[int, int]:
    return triangles.find_asymmetry(arrays_of(matrix), allowance, matrix.indptr.copy())
