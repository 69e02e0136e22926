"""A pattern's entries as the caller lists them: how they are stored, and how products read them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from .._backends.base import Backend
from .._data.foreign import RawMatrix
from .._data.validation import check_shape, positions
from .._types import Array, HostArray
from ..kernels.cpu.gather import ONE
from .keys import register
from .pickling import damaged, validating

_STORED_AS = {"rows": "<i4", "columns": "<i4", "offsets": "<i8"}


def _loaded_array(state: dict[str, Any], name: str) -> HostArray:
    """Formats up to 6 hold NumPy's arrays, and later ones their bytes."""
    stored = state[name]
    return (
        np.frombuffer(stored, _STORED_AS[name]) if type(stored) is bytearray else np.asarray(stored)
    )


def _fit(rows: HostArray, offsets: HostArray | None, n: Any, nnz: Any) -> bool:
    """The values may be more than the entries, if CSR has room to spare, but never fewer."""
    if not all(isinstance(count, Integral) for count in (n, nnz)) or rows.size > nnz:
        return False
    if offsets is None:
        return True
    is_list = offsets.dtype.kind == "i" and offsets.shape == (rows.size,)
    return is_list and bool((np.diff(np.r_[-1, offsets, nnz]) > 0).all())


@dataclass(frozen=True)
class Entries:
    """The listing that a ``Pattern`` was built from. Each duplicate has a derivative of its own."""

    rows: HostArray
    columns: HostArray
    offsets: HostArray | None  # Of their values, among nnz; None for the first. Others are ignored.
    n: int
    nnz: int
    unit_diagonal: bool
    only_diagonal: bool = False  # Whether products ignore the other entries.
    _arrays: dict[Hashable, tuple[Array, ...]] = field(default_factory=dict, init=False)

    def dumped(self) -> dict[str, Any]:
        """In Python's own types. ``torch.load`` takes a bytearray, but not ``bytes`` if empty."""
        state = {"n": int(self.n), "nnz": int(self.nnz), "unit_diagonal": self.unit_diagonal}
        return state | {
            name: None if (array := getattr(self, name)) is None else bytearray(array.astype(dtype))
            for name, dtype in _STORED_AS.items()
        }

    @classmethod
    def loaded(cls, state: dict[str, Any]) -> "Entries":
        """From what ``dumped`` or an earlier release wrote, which may be damaged."""
        with validating():
            rows, columns = _loaded_array(state, "rows"), _loaded_array(state, "columns")
            offsets = None if state["offsets"] is None else _loaded_array(state, "offsets").copy()
        if not _fit(rows, offsets, n := state["n"], nnz := state["nnz"]):
            raise damaged("its entries do not each have a value")
        with validating():
            check_shape((n, n))
            data = np.empty(rows.size, bool)
            matrix = RawMatrix(format="coo", shape=(n, n), data=data, row=rows, col=columns)
            return cls(*positions(matrix), offsets, n, nnz, state["unit_diagonal"])

    def _positions(self) -> tuple[HostArray, ...]:
        listed, size = (self.rows, self.columns), len(self.rows)
        if size == self.nnz and not (self.unit_diagonal or self.only_diagonal):
            return listed
        both = np.full((2, self.nnz), -1, np.int32)
        both[:, slice(size) if self.offsets is None else self.offsets] = listed
        is_diagonal = both[0] == both[1]
        both[:, np.where(is_diagonal, self.unit_diagonal, self.only_diagonal)] = -1
        return tuple(both)

    def _groups(self, transpose: bool, ones: bool) -> tuple[HostArray, ...]:
        major, minor = self._positions()[:: -1 if transpose else 1]
        offsets = np.flatnonzero(major >= 0)
        added = np.arange(self.n if ones else 0, dtype=np.int32)
        major, minor = (np.concatenate([axis[offsets], added]) for axis in (major, minor))
        offsets = np.concatenate([offsets, np.full(len(added), ONE)])
        order = np.argsort(major, kind="stable")
        return np.searchsorted(major[order], np.arange(self.n + 1)), offsets[order], minor[order]

    def _kept(self, backend: Backend, make: Callable[..., Any], *flags: bool) -> tuple[Array, ...]:
        if (key := (backend.name, *flags)) not in self._arrays:
            self._arrays.setdefault(key, tuple(map(backend.persistent, make(*flags))))
        return self._arrays[key]

    def positions(self, backend: Backend) -> tuple[Array, ...]:
        """The row and column of each value, for ``Backend.sample``; -1 for one that is ignored."""
        return self._kept(backend, self._positions)

    def groups(self, backend: Backend, transpose: bool, ones: bool) -> tuple[Array, ...]:
        """The entries by rows, for ``Backend.multiply``; with ``ones``, a unit diagonal's too."""
        return self._kept(backend, self._groups, transpose, ones and self.unit_diagonal)


class Diagonal:
    """A pattern's diagonal, as a matrix for products that takes all of that pattern's values."""

    def __init__(self, entries: Entries) -> None:
        self._entries = replace(entries, only_diagonal=True)
        self._n, self.nnz = entries.n, entries.nnz
        register(self, self._n, self.nnz)
