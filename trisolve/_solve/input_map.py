"""From the entries as a caller's matrix lists them to those of a pattern."""

from itertools import starmap
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._backends.base import Answer, ArrayOps, Backend
from .._backends.choose import ops_for
from .._data.arrays import array_module, device_of, like, moved, on_device, to_host
from .._data.formats import numeric
from .._data.maps import EntryMap, map_onto, map_to_positions
from .._data.sparsity import Sparsity
from .._data.validation import INDEX_ARRAYS, canonical, is_sparse, positions, working_dtype
from .._data.vectors import as_array
from .._types import Array, DType, HostArray, Matrix, SparseMatrix
from .analysis import Gatherer


def _on_host(array: Array) -> HostArray:
    array = array if type(array) is np.ndarray else np.asarray(to_host(array))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _same_numbers(own: Array, given: Array) -> bool:
    return (
        given.dtype.kind == "i"
        and own.shape == given.shape
        and bool((own == like(own, given)).all())
    )


def _kept(given: Array, same: Array | None) -> Array:
    """A copy of a caller's index array, for which a pattern's that is the same may do."""
    if same is None or device_of(same) != device_of(given):
        return ops_for(given).persistent(given) if on_device(given) else np.array(given)
    if same.dtype == given.dtype or not on_device(given):
        return same.astype(given.dtype, copy=False)
    return ops_for(given).persistent(given)


class Listing(NamedTuple):
    """The arrays of a matrix in CSR, CSC or COO, not yet validated, and what works on them."""

    matrix: SparseMatrix
    indices: list[Array]
    data: Array
    ops: ArrayOps
    dtype: DType  # Of the matrix as it was given.

    @classmethod
    def of(cls, A: Matrix, backend: Backend, ops: ArrayOps) -> "Listing":
        """Arrays on the back end's GPU stay there. Other data goes where ``ops`` works."""
        matrix = A if is_sparse(A) and A.format in INDEX_ARRAYS else canonical(A)
        data, dtype = as_array(matrix.data, "A.data"), numeric(A.dtype, "A")
        indices = [getattr(matrix, name) for name in INDEX_ARRAYS[matrix.format]]
        if on_device(data) and {f"cuda:{device_of(a)}" for a in (data, *indices)} == {backend.name}:
            return cls(matrix, indices, data, backend, dtype)
        return cls(matrix, [*map(_on_host, indices)], ops.fetched(data), ops, dtype)

    def values(self) -> Array:
        """The data in the dtype that duplicates add up in: float32 or wider."""
        dtype = working_dtype(self.data.dtype)
        return self.data if self.data.dtype == dtype else self.ops.gather(self.data, None, dtype)


class InputMap(Gatherer):
    """Brings a caller's values to a pattern, or straight to a plan of it, and sums duplicates."""

    def __init__(self, entries: EntryMap | None) -> None:
        super().__init__(lambda: entries)
        self.has_sums = entries is not None and entries.starts is not None
        self._listed: tuple[str, list[Array]] = "", []  # The format, and its own index arrays.
        # The map to the sums that the pattern has no place for, and their rows and columns.
        self._outside: tuple[EntryMap, list[Array]] | None = None

    @classmethod
    def of(
        cls,
        listing: Listing,
        pattern: Sparsity | csr_array,
        unit: bool = False,
        one_side: bool = False,
        is_same: bool = False,
    ) -> "InputMap":
        """Validate a listing where the pattern lies, map it to that, and remember it.

        For a triangle, ``unit`` gives the diagonal ones, and ``one_side`` lets the other
        triangle hold anything. ``is_same`` says that the listing is known to be the pattern's own.
        """
        matrix, ops, entries, outside = listing.matrix, ops_for(pattern.indices), None, None
        own = [*zip((pattern.indptr, pattern.indices), listing.indices, strict=True)]
        is_plain = not (unit or getattr(pattern, "permutation", None)) and matrix.format == "csr"
        is_plain &= listing.data.shape == pattern.indices.shape
        if not (is_plain := is_plain and (is_same or all(starmap(_same_numbers, own)))):
            rows, columns = positions(matrix, move=ops.fetched)
            entries, outside = map_onto(pattern, rows, columns, unit)
            if one_side:
                outside &= columns < rows if pattern.lower else columns > rows
        found = cls(moved(entries, ops.persistent))
        if outside is not None and (offsets := array_module(outside).flatnonzero(outside)).size:
            sums, where = map_to_positions(offsets, rows, columns)
            found._outside = moved(sums, listing.ops.persistent), [*map(ops.persistent, where)]
        found._listed = matrix.format, [_kept(b, a if is_plain else None) for a, b in own]
        return found

    def recognises(self, listing: Listing) -> Answer:
        """Whether the listing is the one that this was made from, so that it is valid too."""
        (form, indices), data = self._listed, listing.data
        if form != listing.matrix.format or data.shape != indices[1].shape:
            return False
        pairs = [*zip(listing.indices, indices, strict=True)]
        for given, own in pairs:
            same_memory = type(given) is type(own)
            if not (same_memory and given.dtype == own.dtype and given.shape == own.shape):
                return False
        return ops_for(indices[1]).equal(pairs)

    def outside_pattern(self, ops: ArrayOps, values: Array) -> tuple[int, ...] | None:
        """The row and column of a nonzero that the pattern has no place for, if there is one."""
        if self._outside is None:
            return None
        entries, where = self._outside
        if not ops.has_nonzero(sums := ops.gather(values, entries, values.dtype)):
            return None
        first = int((to_host(sums) != 0).argmax())
        return tuple(int(axis[first]) for axis in where)
