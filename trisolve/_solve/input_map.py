"""From the entries as a caller's matrix lists them to those of a pattern."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._backends.base import ArrayOps, Backend
from .._backends.cpu.ops import HOST
from .._data.arrays import device_of, on_device, to_host
from .._data.maps import EntryMap, map_onto, map_to_positions
from .._data.sparsity import Sparsity
from .._data.validation import INDEX_ARRAYS, canonical, is_sparse, positions, working_dtype
from .._data.vectors import as_array
from .._types import Array, HostArray, Matrix, SparseMatrix
from .analysis import Gatherer


def _on_host(array: Array) -> HostArray:
    array = array if type(array) is np.ndarray else np.asarray(to_host(array))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


class Listing(NamedTuple):
    """The arrays of a matrix in CSR, CSC or COO, not yet validated, and what works on them."""

    matrix: SparseMatrix
    indices: list[Array]
    data: Array
    ops: ArrayOps

    @classmethod
    def of(cls, A: Matrix, backend: Backend) -> "Listing":
        """Arrays on the back end's GPU stay there, and all others come to the host."""
        matrix = A if is_sparse(A) and A.format in INDEX_ARRAYS else canonical(A)
        data = as_array(matrix.data, "A.data")
        if on_device(data) and f"cuda:{device_of(data)}" != backend.name:
            data = to_host(data)
        indices = [getattr(matrix, name) for name in INDEX_ARRAYS[matrix.format]]
        if on_device(data):
            return cls(matrix, indices, data, backend)
        return cls(matrix, [*map(_on_host, indices)], data, HOST)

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
        self._outside: tuple[EntryMap, HostArray] | None = None

    @classmethod
    def of(
        cls,
        listing: Listing,
        pattern: Sparsity | csr_array,
        unit: bool = False,
        one_side: bool = False,
    ) -> "InputMap":
        """Validate a listing on the host, map it to a pattern, and remember it.

        For a triangle, ``unit`` gives the diagonal ones, and ``one_side`` lets the other
        triangle hold anything.
        """
        matrix, indices = listing.matrix, [*map(_on_host, listing.indices)]
        own = [*zip((pattern.indptr, pattern.indices), indices, strict=True)]
        is_plain = not (unit or getattr(pattern, "permutation", None)) and matrix.format == "csr"
        is_plain &= listing.data.shape == pattern.indices.shape
        if is_plain and all(b.dtype.kind == "i" and np.array_equal(a, b) for a, b in own):
            found, indices = cls(None), [a.astype(b.dtype, copy=False) for a, b in own]
        else:
            rows, columns = positions(matrix)
            entries, outside = map_onto(pattern, rows, columns, unit)
            found, indices = cls(entries), [*map(np.array, indices)]
            if one_side:
                outside &= columns < rows if pattern.lower else columns > rows
            if outside.any():
                sums, where = map_to_positions(outside, rows, columns)
                found._outside = sums.moved(listing.ops.persistent), where
        found._listed = matrix.format, [*map(listing.ops.persistent, indices)]
        return found

    def recognises(self, listing: Listing) -> bool:
        """Whether the listing is the one that this was made from, so that it is valid too."""
        (form, indices), data = self._listed, listing.data
        if form != listing.matrix.format or data.shape != indices[1].shape:
            return False
        pairs = [*zip(listing.indices, indices, strict=True)]
        for given, own in pairs:
            same_memory = type(given) is type(own) is type(data)
            if not (same_memory and given.dtype == own.dtype and given.shape == own.shape):
                return False
        return listing.ops.equal(pairs)

    def outside_pattern(self, ops: ArrayOps, values: Array) -> tuple[int, ...] | None:
        """The row and column of a nonzero that the pattern has no place for, if there is one."""
        if self._outside is None:
            return None
        entries, where = self._outside
        if not ops.has_nonzero(sums := ops.gather(values, entries, values.dtype)):
            return None
        return tuple(where[(to_host(sums) != 0).argmax()].tolist())
