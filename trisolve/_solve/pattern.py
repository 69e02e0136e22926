"""``Pattern``: analyse once, and solve with new values every time."""

import math
from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._backends.base import Call, Compressed, PlanSolve, Scaling
from .._backends.choose import backend_at
from .._backends.cpu.direct import DirectPlan
from .._data.arrays import Layout, like, on_device
from .._data.foreign import foreign_positions, is_foreign_sparse
from .._data.formats import FLOAT64, Route, complex_if, component, own_format, promote, route
from .._data.maps import map_onto, spread
from .._data.options import as_flag
from .._data.triangle import PATTERN, triangle_of
from .._data.validation import INDEX_ARRAYS, check_shape, is_sparse, positions, working_dtype
from .._data.vectors import as_columns, as_mode, as_values, batch_shape
from .._types import Array, ArrayLike, DType, HostArray, SparseMatrix
from .analysis import Analysis
from .input_map import InputMap
from .keys import new_key
from .operator import remembered
from .pickling import VERSION, checked_state, damaged, validating
from .products import Products


@cache
def _dtypes(values: DType, b: DType, has_sums: bool) -> tuple[DType, Route]:
    """The dtype of a plan's values, and the route. Sums of 16-bit duplicates stay in float32."""
    result = promote(values, b)
    precision = FLOAT64 if result.kind in "biu" else component(result)
    storage = component(working_dtype(values)) if has_sums else own_format(values)
    return complex_if(values.kind == "c", storage), route(values, storage, precision, b, False)


def _plans_in_place(
    rows: HostArray, columns: HostArray, n: int, lower: bool, unit: bool
) -> list[DirectPlan]:
    """The host's plans for A and its transpose, if the entries are sorted and all different."""
    for by_rows, major, minor in (True, rows, columns), (False, columns, rows):
        steps = np.diff(major)
        if ((steps > 0) | ((steps == 0) & (np.diff(minor) > 0))).all():
            indptr = np.searchsorted(major, np.arange(n + 1, dtype=major.dtype))
            indptr = indptr.astype(sp.get_index_dtype(maxval=len(major)))
            both = (Compressed(indptr, minor, by_rows ^ t, lower ^ t, unit) for t in (False, True))
            return [DirectPlan(matrix, None) for matrix in both]
    return []


def _are_offsets(offsets: HostArray, count: int, nnz: int) -> bool:
    return offsets.shape == (count,) and bool((np.diff(np.r_[-1, offsets, nnz]) > 0).all())


class Pattern:
    """The analysis of a sparse triangle without its values, for values that change on every solve.

    A pattern is immutable, and can be pickled and shared between threads, streams and devices.

    Parameters
    ----------
    A : CSR, CSC or COO matrix, shape (n, n)
        From SciPy, CuPy, PyTorch, JAX or pydata's sparse, in any order and with duplicates, which
        add up. Only its positions count, those of stored zeros included.
    lower : bool, optional
        Which triangle A is. By default the one with entries; a diagonal matrix is lower.
    unit_diagonal : bool
        Take the diagonal to be ones. A need not store it, and values given for it are ignored.
    reorder : bool
        Find an order of the unknowns that makes A triangular. b and x keep their own order. It
        excludes `lower`.

    Attributes
    ----------
    shape : tuple of int
    nnz : int
        The number of values that a solve takes: the length of ``A.data``.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a diagonal is missing, the other triangle has an entry, or `reorder` meets a cycle.
    ValueError, TypeError
        If A's format, its shape, an index array or an option is not valid.

    Examples
    --------
    >>> L = scipy.sparse.csr_array([[2.0, 0.0], [1.0, 4.0]])
    >>> P = trisolve.Pattern(L)
    >>> P.solve([2.0, 1.0, 4.0], [2.0, 5.0])
    array([1., 1.])
    >>> P.solve([L.data, 2 * L.data], [2.0, 5.0])
    array([[1. , 1. ],
           [0.5, 0.5]])
    """

    __module__ = "trisolve"  # The name that pickles hold.

    def __init__(
        self,
        A: SparseMatrix,
        lower: bool | None = None,
        unit_diagonal: bool = False,
        *,
        reorder: bool = False,
    ) -> None:
        side = None if lower is None else as_flag(lower, "lower")
        unit, reorder = as_flag(unit_diagonal, "unit_diagonal"), as_flag(reorder, "reorder")
        if is_foreign_sparse(A):
            check_shape(tuple(A.shape))
            A = foreign_positions(A)
            nnz, offsets = A.size, A.offsets
        elif is_sparse(A) and A.format in INDEX_ARRAYS:
            check_shape(A.shape)
            nnz, offsets = A.data.size, None
        else:
            raise TypeError(
                f"A is a {type(A).__name__}, which has no list of values to follow; pass "
                "A = scipy.sparse.csr_array(A), and then values in the order of A.data"
            )
        self._analyse(*positions(A), offsets, A.shape[0], nnz, side, unit, reorder)

    def _analyse(
        self,
        rows: HostArray,
        columns: HostArray,
        offsets: HostArray | None,
        n: int,
        nnz: int,
        lower: bool | None,
        unit: bool,
        reorder: bool,
    ) -> None:
        """The entries have the values at ``offsets``, or else the first. The rest are ignored."""
        ones = sp.coo_array((np.ones(len(rows), np.float32), (rows, columns)), shape=(n, n))
        sparsity = triangle_of(ones, lower, unit, True, PATTERN, reorder).sparsity
        self._rows, self._columns, self._unit, self._reorder = rows, columns, unit, reorder
        self._sparsity, self._n, self._nnz, self._offsets = sparsity, n, nnz, offsets
        self._input_map = InputMap(spread(map_onto(sparsity, rows, columns, unit)[0], offsets))
        self._in_place: list[DirectPlan] = []  # Those that read the caller's values as they lie.
        if sparsity.order is None and offsets is None:
            self._in_place = _plans_in_place(rows, columns, n, sparsity.lower, unit)
        self._analyses: dict[int | None, Analysis] = {}  # By GPU; None is the host.
        self._solves: dict[Hashable, PlanSolve] = {}
        self._products, self._key = Products(rows, columns, offsets, n, nnz, unit), new_key(self)

    @property
    def shape(self) -> tuple[int, int]:
        return self._n, self._n

    @property
    def nnz(self) -> int:
        return self._nnz

    def __repr__(self) -> str:
        return f"<{self._n}x{self._n} Pattern with {self._nnz} entries>"

    def _analysis(self, gpu: int | None) -> Analysis:
        if gpu not in self._analyses:
            self._analyses.setdefault(gpu, Analysis(self._sparsity, backend_at(gpu)))
        return self._analyses[gpu]

    def solve(self, values: ArrayLike, b: ArrayLike, trans: str = "N") -> Array:
        """Solve ``A x = b`` with these values in A, or the same with its transpose or adjoint.

        The solve runs where `values` lives, and with CuPy arrays the call does not wait for it. The
        values are not inspected or scaled: a zero on the diagonal gives Inf or NaN.

        Parameters
        ----------
        values : array_like, shape (..., nnz)
            In the order that ``A.data`` had when the pattern was built.
        b : array_like, shape (n,) or (..., n, k)
            The leading axes of the two are batches, which broadcast as in `numpy.linalg.solve`.
        trans : {"N", "T", "H"}

        Returns
        -------
        x : ndarray, shape (..., n) or (..., n, k)
            A new NumPy or CuPy array of b's kind. It has the promotion of the two dtypes, or
            float64 if both are integers.
        """
        mode = as_mode(trans)
        values, b = as_values(values, self._nnz), as_columns(b, self._n, batched=True)
        gpu = values.data.device_id if on_device(values) else None
        backend = self._analysis(gpu).backend
        with backend.active():
            rhs = backend.to_device(b)
            if values.ndim == 1 and b.ndim <= 2:
                return like(b, self._apply(gpu, values, rhs, mode, None))
            blocks = rhs if b.ndim > 1 else rhs[:, None]
            if blocks.shape[:-2] != (batch := batch_shape(values, b)):
                blocks = np.broadcast_to(blocks, batch + blocks.shape[-2:])
            x = self._apply(gpu, values, blocks, mode, None)
            return like(b, x if b.ndim > 1 else x.reshape(x.shape[:-1]))

    def _apply(
        self, gpu: int | None, values: Array, b: Array, mode: tuple[bool, bool], out: Array | None
    ) -> Array:
        """Solve on the current GPU, or for None on the host. ``out`` is row-major."""
        key = gpu, mode, values.dtype, values.shape, b.dtype, b.shape, b.strides
        if (solve := self._solves.get(key)) is None:
            solve = self._bind(gpu, Layout.of(values), Layout.of(b), *mode)
            remembered(self._solves, key, solve)
        return solve(values, b, out)

    def _bind(
        self, gpu: int | None, values: Layout, b: Layout, transpose: bool, conjugate: bool
    ) -> PlanSolve:
        """Return the solve for such arrays: it gathers the values into a plan's, and runs that."""
        analysis, input_map = self._analysis(gpu), self._input_map
        backend, (stored, route) = (
            analysis.backend,
            _dtypes(values.dtype, b.dtype, input_map.has_sums),
        )
        if 0 in b.shape:
            return lambda values, b, out: np.empty(b.shape, route.result)
        call = Call(route, conjugate, b, Layout.row_major(route.result, b.shape))
        if gpu is None and self._in_place and self._in_place[transpose].takes(route):
            in_place = self._in_place[transpose].bind(values, Scaling(), call)
            return lambda values, b, out: in_place(backend.convert(values, stored), b, out)
        k = b.shape[-1] if len(b.shape) > 1 else 1
        plan, target = analysis.plan(
            transpose, k << route.split, math.prod(b.shape[:-2]), once=True
        )
        entries = input_map.map_to(backend, target)
        assert entries is not None
        gathered = Layout.row_major(stored, (*values.shape[:-1], entries.sources.size))
        solve = plan.bind(gathered, Scaling(), call)
        return lambda values, b, out: solve(backend.gather(values, entries, stored), b, out)

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "rows": self._rows,
            "columns": self._columns,
            "offsets": self._offsets,
            "n": self._n,
            "nnz": self._nnz,
            "lower": None if self._reorder else self._sparsity.lower,
            "unit_diagonal": self._unit,
            "reorder": self._reorder,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = checked_state(state)
        n, coordinates = state["n"], (state["rows"], state["columns"])
        offsets, nnz = state["offsets"], state["nnz"]
        if offsets is not None and not _are_offsets(offsets, len(state["rows"]), nnz):
            raise damaged("its entries do not each have a value")
        with validating():
            check_shape((n, n))
            # The values may be more than the entries, if CSR has room to spare, but never fewer.
            listed = np.empty(min(nnz, len(state["rows"])), bool)
            rows, columns = positions(sp.coo_array((listed, coordinates), shape=(n, n)))
            flags = state["lower"], state["unit_diagonal"], state["reorder"]
            self._analyse(rows, columns, offsets, n, nnz, *flags)
