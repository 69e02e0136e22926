"""The index arrays with which a pattern's entries enter the derivatives of a solve."""

from typing import Any

import numpy as np

from .._backends.base import Backend
from .._types import HostArray


class Products:
    """For entries as the caller lists them, so that each duplicate has a derivative of its own.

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
        self._held: dict[tuple[str, bool | None], tuple[Any, ...]] = {}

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

    def _on(self, backend: Backend, transpose: bool | None) -> tuple[Any, ...]:
        if (key := (backend.name, transpose)) not in self._held:
            arrays = self._positions() if transpose is None else self._grouped(transpose)
            self._held.setdefault(key, tuple(map(backend.persistent, arrays)))
        return self._held[key]

    def entries(self, backend: Backend, transpose: bool) -> tuple[Any, ...]:
        """For ``Backend.sample``."""
        return self._on(backend, None)[:: -1 if transpose else 1]

    def groups(self, backend: Backend, transpose: bool) -> tuple[Any, ...]:
        """For ``Backend.multiply``."""
        return self._on(backend, transpose)
