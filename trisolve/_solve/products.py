"""The index arrays with which a pattern's entries enter the derivatives of a solve."""

import numpy as np

from .._backends.base import Backend
from .._types import Array, HostArray


class Products:
    """Index arrays for the entries as the caller lists them, so each duplicate has its derivative.

    Each array is built on first need. Threads may race here as in ``Analysis``.
    """

    def __init__(
        self,
        rows: HostArray,
        columns: HostArray,
        offsets: HostArray | None,
        n: int,
        nnz: int,
        unit: bool,
    ) -> None:
        self._listed, self._offsets, self._n, self._nnz = (rows, columns), offsets, n, nnz
        self._unit = unit
        self._arrays: dict[tuple[str, bool | None], tuple[Array, ...]] = {}

    def _positions(self) -> tuple[HostArray, ...]:
        """The row and column of each value; -1 for one that a solve ignores."""
        rows, columns = self._listed
        if len(rows) == self._nnz and not self._unit:
            return rows, columns
        both = np.full((2, self._nnz), -1, np.int32)
        both[:, slice(len(rows)) if self._offsets is None else self._offsets] = rows, columns
        if self._unit:
            both[:, both[0] == both[1]] = -1
        return tuple(both)

    def _grouped(self, transpose: bool) -> tuple[HostArray, ...]:
        major, minor = self._positions()[:: -1 if transpose else 1]
        offsets = np.argsort(major, kind="stable")
        return np.searchsorted(major[offsets], np.arange(self._n + 1)), offsets, minor[offsets]

    def _on(self, backend: Backend, transpose: bool | None) -> tuple[Array, ...]:
        if (key := (backend.name, transpose)) not in self._arrays:
            arrays = self._positions() if transpose is None else self._grouped(transpose)
            self._arrays.setdefault(key, tuple(map(backend.persistent, arrays)))
        return self._arrays[key]

    def entries(self, backend: Backend, transpose: bool) -> tuple[Array, ...]:
        """The rows and columns that ``Backend.sample`` takes."""
        return self._on(backend, None)[:: -1 if transpose else 1]

    def groups(self, backend: Backend, transpose: bool) -> tuple[Array, ...]:
        """The entries grouped by rows, as ``Backend.multiply`` takes them."""
        return self._on(backend, transpose)
