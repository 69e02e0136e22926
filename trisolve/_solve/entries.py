"""A pattern's entries as the caller lists them, and how they enter the derivatives of a solve."""

from dataclasses import dataclass, field

import numpy as np

from .._backends.base import Backend
from .._types import Array, HostArray


@dataclass(frozen=True)
class Entries:
    """The listing that a ``Pattern`` was built from. Each duplicate has a derivative of its own."""

    rows: HostArray
    columns: HostArray
    offsets: HostArray | None  # Of their values, among nnz; None for the first. Others are ignored.
    n: int
    nnz: int
    unit_diagonal: bool
    _arrays: dict[tuple[str, bool | None], tuple[Array, ...]] = field(default_factory=dict)

    def _positions(self) -> tuple[HostArray, ...]:
        """The row and column of each value; -1 for one that a solve ignores."""
        listed, size = (self.rows, self.columns), len(self.rows)
        if size == self.nnz and not self.unit_diagonal:
            return listed
        both = np.full((2, self.nnz), -1, np.int32)
        both[:, slice(size) if self.offsets is None else self.offsets] = listed
        if self.unit_diagonal:
            both[:, both[0] == both[1]] = -1
        return tuple(both)

    def _grouped(self, transpose: bool) -> tuple[HostArray, ...]:
        major, minor = self._positions()[:: -1 if transpose else 1]
        offsets = np.argsort(major, kind="stable")
        return np.searchsorted(major[offsets], np.arange(self.n + 1)), offsets, minor[offsets]

    def on(self, backend: Backend, transpose: bool | None = None) -> tuple[Array, ...]:
        """The rows and columns for ``sample``; or with a direction, the groups for ``multiply``."""
        if (key := (backend.name, transpose)) not in self._arrays:
            arrays = self._positions() if transpose is None else self._grouped(transpose)
            self._arrays.setdefault(key, tuple(map(backend.persistent, arrays)))
        return self._arrays[key]
