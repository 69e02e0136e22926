"""Reading the values of a matrix that has a solver's pattern, where they live."""

from typing import Any, NamedTuple

import numpy as np

from .._data.arrays import device_of, on_device, to_host
from .._data.formats import numeric
from .._data.maps import EntryMap, map_of_strays, map_onto
from .._data.options import Options
from .._data.triangle import check_size, outside, singular, triangle_of
from .._data.validation import INDEX_ARRAYS, canonical, is_sparse, positions, working_dtype
from .._data.vectors import as_array
from .._types import DType, HostArray
from .gatherer import Gatherer
from .prepared import PreparedTriangle
from .rounding import narrows, needs_shifts, stored_dtype


class _Listing(NamedTuple):
    """One way to list a matrix's entries. The indices and the map are where its values live."""

    format: str
    indices: list[Any]
    gatherer: Gatherer
    strays: EntryMap | None = None  # To the sums that must be zero, since the triangle lacks them.
    stray_positions: Any = None


def _on_host(array: Any) -> HostArray:
    array = np.asarray(to_host(array))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class Updater:
    """What a solver shares with those that ``with_values`` makes from it.

    It remembers the last listing that it met, so that the next like it is validated by one
    comparison. Call everything inside ``backend.active()``.
    """

    def __init__(self, first: PreparedTriangle, unit: bool, check: bool) -> None:
        self._analysis, self.unit, self.check = first.analysis, unit, check
        self._own, self._plan = first.gatherer, first.plan
        self._planned = Gatherer(first.analysis, origin=first.plan)
        self._last: _Listing | None = None

    def _recalled(self, A: Any, indices: list[Any], data: Any) -> _Listing | None:
        last, home = self._last, self._own.home(data)
        if last is None or last.format != A.format or data.shape != last.indices[1].shape:
            return None
        for given, known in zip(indices, last.indices, strict=True):
            alike = type(given) is type(known) is type(data) and given.dtype == known.dtype
            if not (alike and given.shape == known.shape and home.equal(given, known)):
                return None
        return last

    def _is_the_sparsity(self, A: Any, indices: list[HostArray]) -> bool:
        sparsity = self._analysis.sparsity
        pairs = zip(indices, (sparsity.indptr, sparsity.indices), strict=True)
        return (
            (A.format, A.data.shape, self.unit) == ("csr", (sparsity.nnz,), False)
            and sparsity.order is None
            and all(given.dtype.kind == "i" and np.array_equal(given, own) for given, own in pairs)
        )

    def _mapped(self, A: Any, indices: list[HostArray]) -> _Listing:
        """Validate index arrays on the host, and find where their values belong."""
        sparsity = self._analysis.sparsity
        if self._is_the_sparsity(A, indices):
            shared = sparsity.indices.astype(indices[1].dtype, copy=False)
            return _Listing("csr", [indices[0].copy(), shared], self._own)
        rows, columns = positions(A)
        entries, stray = map_onto(sparsity, rows, columns, self.unit)
        gatherer = Gatherer(self._analysis, entries)
        if not self.check:
            stray &= columns < rows if sparsity.lower else columns > rows
        strays = map_of_strays(stray, rows, columns) if stray.any() else ()
        return _Listing(A.format, [*map(np.array, indices)], gatherer, *strays)

    def _listing(self, A: Any, data: Any) -> _Listing:
        indices = [getattr(A, name) for name in INDEX_ARRAYS[A.format]]
        if not on_device(data):
            indices = [*map(_on_host, indices)]
        if (found := self._recalled(A, indices, data)) is None:
            found = self._mapped(A, [*map(_on_host, indices)])
            if on_device(data):
                upload = self._analysis.backend.persistent
                strays = found.strays and found.strays.moved(upload)
                found = found._replace(indices=[*map(upload, found.indices)], strays=strays)
            self._own.keeps_maps, self._last = True, found
        return found

    def _refuse_strays(self, A: Any, listing: _Listing, data: Any) -> None:
        home, sparsity = self._own.home(data), self._analysis.sparsity
        sums = home.gather(data, listing.strays, data.dtype, False)
        if home.has_nonzero(sums):
            if sparsity.order is None:  # It has the advice for a matrix that is no such triangle.
                triangle_of(A, sparsity.lower, self.unit, self.check)
            raise outside(tuple(listing.stray_positions[(to_host(sums) != 0).argmax()].tolist()))

    def _refuse_zeros(self, gatherer: Gatherer, data: Any) -> None:
        if not self.unit and gatherer.home(data).has_zero(diagonal := gatherer.diagonal(data)):
            raise singular(int((to_host(diagonal) == 0).argmax()))

    def _prepared(
        self, gatherer: Gatherer, data: Any, dtype: DType, options: Options
    ) -> PreparedTriangle:
        """Values that the plan holds exactly are kept there alone. The host rounds others."""
        stored = stored_dtype(dtype, options)
        exact = not narrows(dtype, options)
        if gatherer.has_sums and stored != data.dtype:  # Duplicates add up in A's working dtype.
            exact = stored.itemsize > data.itemsize
            gatherer, data = self._own, gatherer.for_sparsity(data, data.dtype)
        if exact:
            values = gatherer.for_plan(self._plan, data, stored, lasting=True)
            if not needs_shifts(values, dtype, options, gatherer.home(values)):
                self._refuse_zeros(self._planned, values)  # Here the diagonal lies close together.
                return PreparedTriangle(self._planned, values, dtype, options)
        data = gatherer.for_sparsity(to_host(data), data.dtype)
        self._refuse_zeros(self._own, data)
        return PreparedTriangle(self._own, data, dtype, options)

    def prepared(self, A: Any, options: Options) -> PreparedTriangle:
        """For a matrix from ``as_matrix``."""
        dtype, backend = numeric(A.dtype, "A"), self._analysis.backend
        check_size(self._analysis.sparsity, A.shape[0])
        if not (is_sparse(A) and A.format in INDEX_ARRAYS):
            A = canonical(A)
        data = as_array(A.data, "A.data")
        if on_device(data) and f"cuda:{device_of(data)}" != backend.name:
            data = to_host(data)
        listing = self._listing(A, data)
        if data.dtype != (working := working_dtype(dtype)):
            data = self._own.home(data).gather(data, None, working, False)
        if listing.strays:
            self._refuse_strays(A, listing, data)
        return self._prepared(listing.gatherer, data, dtype, options)

    @property
    def arrays(self) -> list[Any]:
        arrays = self._own.arrays + self._planned.arrays
        if last := self._last:
            arrays += last.indices + last.gatherer.arrays
            arrays += *(last.strays or ()), last.stray_positions
        return arrays
