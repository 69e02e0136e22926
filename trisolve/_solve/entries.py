"""A pattern's entries as the caller lists them: how they are stored, and how products read them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import numpy as np

from .._backends.base import Backend
from .._data.foreign import RawMatrix, foreign_positions, is_foreign_sparse, is_tensor
from .._data.indexing import starts_in
from .._data.maps import located
from .._data.sparsity import Sparsity
from .._data.validation import INDEX_ARRAYS, check_shape, is_sparse, positions
from .._types import Array, HostArray, SparseMatrix
from ..kernels.cpu.gather import ONE, ZERO
from ..kernels.cpu.listings import is_canonical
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


def _how_to_sort(A: Any) -> str:
    """Each library skips the work if it has flagged A as sorted, which it may do wrongly."""
    if not is_tensor(A):
        is_flagged = A.format == "coo" and getattr(A, "has_canonical_format", False)
        return "set A.has_canonical_format = False and " * is_flagged + "call A.sum_duplicates()"
    if str(A.layout) == "torch.sparse_coo" and not A.is_coalesced():
        return "take A = A.coalesce()"
    return (
        "take C = A.to_sparse_coo() and "
        "A = torch.sparse_coo_tensor(C._indices(), C._values(), C.shape).coalesce()"
    )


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

    @classmethod
    def of(cls, A: SparseMatrix, unit_diagonal: bool, as_listed: bool) -> "Entries":
        """Validate a user's matrix. Unless ``as_listed``, its own library must not reorder it."""
        if is_foreign_sparse(A):
            check_shape(tuple(A.shape))
            matrix = foreign_positions(A)
            nnz, offsets, may_move = matrix.size, matrix.offsets, is_tensor(A)
        elif is_sparse(A) and A.format in INDEX_ARRAYS:
            check_shape(A.shape)
            matrix, nnz, offsets, may_move = A, A.data.size, None, True
        else:
            raise TypeError(
                f"A is a {type(A).__name__}, which has no list of values to follow; pass "
                "A = scipy.sparse.csr_array(A), and then values in the order of A.data"
            )
        entries = cls(*positions(matrix), offsets, matrix.shape[0], nnz, unit_diagonal)
        is_checked = may_move and not as_listed and not entries.are_too_few
        if is_checked and entries.starts(matrix.format != "csc") is None:
            raise ValueError(
                "A is unsorted or has duplicates, so its library may later reorder its values, "
                f"which a pattern cannot notice; first {_how_to_sort(A)}, or pass as_listed=True "
                "to keep today's order, and take later values from P.values(A)"
            )
        return entries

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

    @property
    def are_too_few(self) -> bool:
        """Whether a diagonal must be missing. An ``indptr`` could then take far more memory."""
        return not self.unit_diagonal and 2 * len(self.rows) < self.n

    def starts(self, by_rows: bool) -> HostArray | None:
        """Their ``indptr``, if they are all different and listed as sorted CSR or CSC would be."""
        major, minor = (self.rows, self.columns)[:: 1 if by_rows else -1]
        indptr = starts_in(major, self.n)
        return indptr if indptr is not None and is_canonical(indptr, minor) else None

    def sources(self, sparsity: Sparsity) -> HostArray:
        """Each value's offset in the pattern's triangle; ``ZERO`` for all duplicates but one."""
        offsets = np.arange(len(self.rows)) if self.offsets is None else self.offsets
        listed, order = (self.rows, self.columns), sparsity.permutation
        listed = (order.rank[self.rows], order.rank[self.columns]) if order else listed
        places = np.full(sparsity.nnz, self.nnz)  # Those that are not listed land past the end.
        places[located(sparsity, listed)[0]] = offsets
        sources = np.full(self.nnz + 1, ZERO, sparsity.offset_dtype)
        sources[places] = np.arange(sparsity.nnz)
        return sources[:-1]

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
