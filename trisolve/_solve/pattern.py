"""``Pattern``: analyse once, and solve with new values every time."""

from collections.abc import Hashable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import DTypeLike

from .._backends.base import UNSCALED, Call, Compressed, PlanSolve
from .._backends.choose import backend_at
from .._backends.cpu.direct import DirectPlan
from .._data.arrays import Layout, device_of, like, on_device
from .._data.foreign import RawMatrix
from .._data.formats import (
    FLOAT32,
    FLOAT64,
    Route,
    as_format,
    complex_if,
    component,
    numeric,
    own_format,
    promote,
    route,
)
from .._data.maps import map_onto, spread
from .._data.options import as_flag, check_formats
from .._data.sparsity import Sparsity
from .._data.triangle import PATTERN, triangle_of
from .._data.validation import as_matrix, working_dtype
from .._data.vectors import as_columns, as_mode, as_values, batch_shape
from .._types import Array, ArrayLike, DType, Matrix, Mode, Out, SparseMatrix
from .analysis import Analysis, Target, for_setup
from .entries import Diagonal, Entries
from .input_map import InputMap, Listing
from .keys import register
from .operator import remember
from .pickling import VERSION, checked_state, validating


@cache
def _dtypes(
    values: DType, b: DType, precision: DType | None, has_sums: bool
) -> tuple[DType, Route]:
    """The dtype of a plan's values, and the route. Sums of 16-bit duplicates stay in float32."""
    check_formats(values, precision)
    result = promote(values, b)
    result = FLOAT64 if result.kind in "biu" else result
    precision = component(promote(result, FLOAT32)) if precision is None else precision
    storage = component(working_dtype(values)) if has_sums else own_format(values)
    stored = complex_if(values.kind == "c", storage)
    return stored, route(values, storage, precision, b, False, result)


def _positions(entries: Entries) -> sp.sparray:
    """A matrix of ones: CSR or CSC if the entries are so sorted and all different, else COO."""
    ones, shape = np.ones(len(entries.rows), np.float32), (entries.n,) * 2
    for kind, by_rows in (sp.csr_array, True), (sp.csc_array, False):
        if not entries.are_too_few and (indptr := entries.starts(by_rows)) is not None:
            return kind((ones, entries.columns if by_rows else entries.rows, indptr), shape)
    return sp.coo_array((ones, (entries.rows, entries.columns)), shape)


def _plans_in_place(A: sp.sparray, lower: bool, unit: bool) -> list[DirectPlan]:
    """The host's plans for sorted CSR or CSC, and for its transpose."""
    arrays, by_rows = (A.indptr, A.indices), A.format == "csr"
    return [
        DirectPlan(Compressed(*arrays, by_rows ^ t, lower ^ t, unit), None) for t in (False, True)
    ]


def _input_map(entries: Entries, sparsity: Sparsity) -> InputMap:
    found = map_onto(sparsity, entries.rows, entries.columns, entries.unit_diagonal)[0]
    return InputMap(spread(found, entries.offsets))


class Pattern:
    """The analysis of a sparse triangle without its values, for values that change on every solve.

    A pattern is immutable, and can be pickled and shared between threads, streams and devices.
    ``torch.load`` takes it after ``torch.serialization.add_safe_globals([trisolve.Pattern])``.

    Parameters
    ----------
    A : CSR, CSC or COO matrix, shape (n, n)
        From SciPy, CuPy, PyTorch, JAX or pydata's sparse. Only its positions count, those of
        stored zeros included.
    lower : bool, optional
        Which triangle A is. By default the one with entries; a diagonal matrix is lower.
    unit_diagonal : bool
        Take the diagonal to be ones. A need not store it, and values given for it are ignored.
    reorder : bool
        Find an order of the unknowns that makes A triangular. b and x keep their own order. It
        excludes `lower`.
    as_listed : bool
        Take a matrix of SciPy, CuPy or PyTorch that is unsorted or has duplicates, which add up.
        Those libraries reorder such a matrix's values, often in place, so take them from `values`
        or from an array of your own.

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
        If A's format, its shape, an index array or an option is not valid; or if A is unsorted or
        has duplicates, and needs `as_listed`.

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
        as_listed: bool = False,
    ) -> None:
        side = None if lower is None else as_flag(lower, "lower")
        unit, reorder = as_flag(unit_diagonal, "unit_diagonal"), as_flag(reorder, "reorder")
        self._analyse(Entries.of(A, unit, as_flag(as_listed, "as_listed")), side, reorder)

    def _analyse(self, entries: Entries, lower: bool | None, reorder: bool) -> None:
        ones, unit = _positions(entries), entries.unit_diagonal
        sparsity = triangle_of(ones, lower, unit, True, PATTERN, reorder, copy=False).sparsity
        self._entries, self._sparsity, self._reorder = entries, sparsity, reorder
        is_plain = ones.format != "coo" and not sparsity.permutation and entries.offsets is None
        # The plans that read the caller's values as they lie. Only the others need a map.
        self._in_place = _plans_in_place(ones, sparsity.lower, unit) if is_plain else []
        self._input_map = cache(partial(_input_map, entries, sparsity))
        self._analyses: dict[int | None, Analysis] = {}  # By GPU; None is the host.
        self._solves: dict[Hashable, PlanSolve] = {}
        self._matrices: dict[int | None, InputMap] = {}  # For the last that `values` read, by GPU.
        self._n, self._nnz = entries.n, entries.nnz
        self._diagonal = Diagonal(entries)
        register(self, self._n, self._nnz)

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
            backend = backend_at(gpu)
            with backend.active(), backend.setup_stream():
                sparsity = for_setup(self._sparsity, backend)
            self._analyses.setdefault(gpu, Analysis(sparsity, backend))
        return self._analyses[gpu]

    def values(self, A: Matrix) -> Array:
        """Return A's values in the order that `solve` takes, however A lists them.

        Parameters
        ----------
        A : sparse matrix or array_like, shape (n, n)
            In any format. Duplicates add up, and entries that it lacks count as zeros.

        Returns
        -------
        values : ndarray, shape (nnz,)
            A new array of A's dtype, or float64 for integers: CuPy's for a CuPy matrix, and else
            NumPy's. Where the pattern lists a position more than once, one of them has its value.

        Raises
        ------
        ValueError
            If A has another shape, or a nonzero outside the pattern.

        Examples
        --------
        >>> P = trisolve.Pattern(scipy.sparse.csc_array(np.tri(3)))
        >>> P.values([[1, 0, 0], [2, 3, 0], [4, 0, 6]])
        array([1., 2., 4., 3., 0., 6.])
        """
        matrix, sparsity = as_matrix(A), self._sparsity
        if matrix.shape != self.shape:
            raise ValueError(f"A has shape {matrix.shape}; pass one of the pattern's, {self.shape}")
        gpu = None if isinstance(matrix, RawMatrix) else device_of(matrix)
        with (backend := backend_at(gpu)).active():
            listing, input_map = Listing.of(matrix, backend, backend), self._matrices.get(gpu)
            if not (input_map and input_map.recognises(listing)):
                input_map = self._matrices[gpu] = InputMap.of(listing, sparsity)
            if entry := input_map.outside_pattern(backend, data := listing.values()):
                raise ValueError(f"entry {entry} of A is outside the pattern; build a new Pattern")
            target = Target("listed", partial(self._entries.sources, sparsity))
            values, dtype = input_map.gather(backend, data, target, data.dtype), matrix.dtype
            dtype = complex_if(dtype.kind == "c", own_format(numeric(dtype, "A")))
            return backend.convert(values, dtype) if self._nnz else values.astype(dtype)

    def solve(
        self,
        values: ArrayLike,
        b: ArrayLike,
        trans: str = "N",
        *,
        precision: DTypeLike | None = None,
    ) -> Array:
        """Solve ``A x = b`` with these values in A, or the same with its transpose or adjoint.

        The solve runs where `values` lives, and with CuPy arrays the call does not wait for it. The
        values are not inspected or scaled: a zero on the diagonal gives Inf or NaN.

        Parameters
        ----------
        values : array_like, shape (..., nnz)
            In the order that ``A.data`` had when the pattern was built, as `values` gives them.
        b : array_like, shape (n,) or (..., n, k)
            The leading axes of the two are batches, which broadcast as in `numpy.linalg.solve`.
        trans : {"N", "T", "H"}
        precision : str or dtype, optional
            The format in which x is carried along the solve. By default that of the result, and
            float32 at least.

        Returns
        -------
        x : ndarray, shape (..., n) or (..., n, k)
            A new NumPy or CuPy array of b's kind. It has the promotion of the two dtypes, or
            float64 if both are integers, whatever the `precision`.
        """
        mode = as_mode(trans)
        carried = None if precision is None else as_format(precision, "precision")
        values, b = as_values(values, self._nnz), as_columns(b, self._n, batched=True)
        gpu = values.data.device_id if on_device(values) else None
        backend = self._analysis(gpu).backend
        with backend.active((self, values, b)):
            rhs = backend.to_device(b)
            if values.ndim == 1 and b.ndim <= 2:
                return like(b, self._apply(gpu, values, rhs, mode, None, carried))
            blocks = rhs if b.ndim > 1 else rhs[:, None]
            if blocks.shape[:-2] != (batch := batch_shape(values, b)):
                blocks = np.broadcast_to(blocks, batch + blocks.shape[-2:])
            x = self._apply(gpu, values, blocks, mode, None, carried)
            return like(b, x if b.ndim > 1 else x.reshape(x.shape[:-1]))

    def _apply(
        self,
        gpu: int | None,
        values: Array,
        b: Array,
        mode: Mode,
        out: Out,
        precision: DType | None = None,
    ) -> Array:
        """Solve on the current GPU, or for None on the host. ``out`` is row-major."""
        key = gpu, mode, precision, values.dtype, values.shape, b.dtype, b.shape, b.strides
        if (solve := self._solves.get(key)) is None:
            solve = self._bind(gpu, Layout.of(values), Layout.of(b), mode, precision)
            remember(self._solves, key, solve)
        return solve(values, b, out)

    def _bind(
        self, gpu: int | None, values: Layout, b: Layout, mode: Mode, precision: DType | None
    ) -> PlanSolve:
        """Return the solve for such arrays: it gathers the values into a plan's, and runs that."""
        backend, (transpose, conjugate) = self._analysis(gpu).backend, mode
        has_sums = not self._in_place and self._input_map().has_sums
        stored, route = _dtypes(values.dtype, b.dtype, precision, has_sums)
        if 0 in b.shape:
            return lambda values, b, out: np.empty(b.shape, route.result)
        call = Call(route, conjugate, b, Layout.row_major(route.result, b.shape))
        if gpu is None and self._in_place and self._in_place[transpose].takes(route):
            in_place = self._in_place[transpose].bind(values, UNSCALED, call)
            return lambda values, b, out: in_place(backend.convert(values, stored), b, out)
        plan, target = self._analysis(gpu).plan(transpose, call.k, call.items, once=True)
        input_map = self._input_map()
        with nullcontext() if input_map.has_map(backend, target) else backend.setup_stream():
            entries = input_map.map_to(backend, target)
        assert entries is not None
        gathered = Layout.row_major(stored, (*values.shape[:-1], entries.sources.size))
        solve = plan.bind(gathered, UNSCALED, call)
        return lambda values, b, out: solve(backend.gather(values, entries, stored), b, out)

    def __getstate__(self) -> dict[str, Any]:
        """In Python's own types alone, which ``torch.load`` allows by default."""
        lower = None if self._reorder else bool(self._sparsity.lower)
        listed = self._entries.dumped()
        return {"version": VERSION, **listed, "lower": lower, "reorder": self._reorder}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = checked_state(state)
        entries = Entries.loaded(state)
        with validating():
            self._analyse(entries, state["lower"], state["reorder"])
