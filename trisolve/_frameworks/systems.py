"""A general system as an owner of operations: where its entries lie, and what solves with it.

Unlike a ``Pattern``'s, its positions come with each call, in the framework's own arrays. Every
operation brings the solver to its own values, so a backward pass is right wherever that has gone
since.
"""

import json
from collections.abc import Callable
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from .._backends.base import Backend
from .._backends.choose import backend_at
from .._calls.linear_solver import LinearSolver
from .._calls.report import ConvergenceError
from .._data.arrays import device_of, moved, to_host
from .._data.foreign import raw_matrix
from .._data.formats import FLOAT64, promote
from .._data.indexing import index_dtype
from .._data.maps import EntryMap, sorted_positions, spread
from .._data.validation import positions
from .._refine.judge import largest
from .._solve.entries import Entries
from .._solve.keys import register
from .._solve.operator import copy_into
from .._solve.reading import Source
from .._types import Array, SparseMatrix


class Afresh:
    """It stands in for a solver that the caller has not given, and makes one for each solve.

    ``settings`` are that one's other keywords, in JSON. If it ``keeps`` the latest, the solves of
    the derivatives use that.
    """

    def __init__(self, M: Any, settings: str, keeps: bool = True) -> None:
        self.M, self.settings, self.keeps = M, settings, keeps
        self.latest: LinearSolver | None = None
        register(self, 0)

    def solver(self, A: SparseMatrix) -> LinearSolver:
        self.latest = None  # Its memory goes first.
        solver = LinearSolver(A, self.M, **json.loads(self.settings))
        self.latest = solver if self.keeps else None
        return solver


Solver: TypeAlias = LinearSolver | Afresh


class _Listed:
    """The positions of a matrix's values, validated, and the way from those to sorted CSR."""

    def __init__(self, backend: Backend, outline: tuple[Any, ...], indices: list[Array]) -> None:
        form, n, nnz, *_ = self._outline = outline
        on_host = [np.array(to_host(array)) for array in indices]
        matrix = raw_matrix(form, (n, n), np.empty(nnz, bool), *on_host)
        rows, columns = positions(matrix)
        self.entries = Entries(rows, columns, matrix.offsets, n, nnz, unit_diagonal=False)
        indptr, columns, sources = sorted_positions(rows, columns, n)
        dtype = index_dtype(nnz)
        if len(rows) < nnz:
            sources = spread(sources or EntryMap(np.arange(len(rows), dtype=dtype)), matrix.offsets)
        csr = columns.astype(dtype, copy=False), indptr.astype(dtype)
        self._indices, self._csr, self._sources = moved(
            (tuple(on_host), csr, sources), backend.persistent
        )

    def recognises(self, backend: Backend, outline: tuple[Any, ...], indices: list[Array]) -> bool:
        pairs = [*zip(indices, self._indices, strict=True)]
        return outline == self._outline and bool(backend.equal(pairs))

    def matrix(self, backend: Backend, values: Array) -> SparseMatrix:
        """It may share the values."""
        data = backend.gather(values, self._sources, values.dtype)
        return Source(data, self._csr[0], self._csr[1], data.dtype).to_matrix()


_latest: WeakKeyDictionary[Solver, _Listed] = WeakKeyDictionary()


def _solve_any_size(
    solver: LinearSolver, backend: Backend, b: Array, trans: str, out: Array
) -> None:
    """For a gradient, which may vanish or overflow as in any other operation, and is no failure.

    A column that is far from 1 is scaled, and one with an Inf or a NaN gives NaN.
    """
    wide, least = promote(b.dtype, FLOAT64), float(np.finfo(b.dtype).tiny) ** 0.5
    with np.errstate(all="ignore"):
        peaks = np.array([largest(backend.convert(own, wide)) for own in (b.T, [b])[b.ndim == 1]])
        if ((peaks == 0) | ((least < peaks) & (peaks < 1 / least))).all():
            solver.solve(b, trans, out=out)
            return
        units, is_finite = 2.0 ** np.frexp(peaks)[1].clip(-1000, 1000), np.isfinite(peaks)
        scaled = np.where(is_finite, to_host(b) / units, 0).astype(b.dtype)
        copy_into(out, np.where(is_finite, solver.solve(scaled, trans) * units, np.nan))


class System:
    """A solver, and the positions of n rows' values. The form is as ``raw_matrix`` takes it."""

    def __init__(self, solver: Solver, form: str, n: int, nnz: int, *indices: Array) -> None:
        backend, arrays = backend_at(device_of(indices[0])), [*indices]
        outline = form, n, nnz, backend.name, *((array.dtype, array.shape) for array in indices)
        with backend.active():
            listed = _latest.get(solver)
            if not (listed and listed.recognises(backend, outline, arrays)):
                listed = _latest[solver] = _Listed(backend, outline, arrays)
        self._solver, self._listed, self._entries = solver, listed, listed.entries
        self._n, self.nnz = n, nnz
        register(self, n, nnz)

    def __repr__(self) -> str:
        return f"<{self._n}x{self._n} system with {self.nnz} entries>"

    def solve(
        self, backend: Backend, transpose: bool, values: Array, guess: Array, b: Array, out: Array
    ) -> None:
        """A^-1 b. A guess of zeros counts as none."""

        def solve(solver: LinearSolver, item: tuple[int, ...]) -> None:
            x0 = backend.packed(guess[item], b.dtype)
            x0 = x0 if backend.has_nonzero(x0) else None
            solver.solve(b[item], "NT"[transpose], x0=x0, out=out[item])

        self._for_each(backend, values, solve, None)

    def solve_for_derivative(
        self, backend: Backend, transpose: bool, values: Array, b: Array, out: Array
    ) -> None:
        def solve(solver: LinearSolver, item: tuple[int, ...]) -> None:
            _solve_any_size(solver, backend, b[item], "NT"[transpose], out[item])

        try:
            self._for_each(backend, values, solve, getattr(self._solver, "latest", None))
        except ConvergenceError as error:
            error.args = (f"in the solve for a derivative, whose b is a gradient: {error}",)
            raise

    def _for_each(
        self, backend: Backend, values: Array, solve: Callable[..., None], latest: Any
    ) -> None:
        """The items of a batch take turns, as a sequence of matrices does."""
        owner: Any = self._solver
        solver = latest if isinstance(owner, Afresh) else owner
        with backend.active():  # Not as an operation that a graph may capture: it waits.
            for item in np.ndindex(values.shape[:-1]):
                A = self._listed.matrix(backend, values[item])
                if is_new := solver is None:
                    solver = owner.solver(A)
                with solver._in_turn():
                    if not is_new:
                        solver.update(A)
                    solve(solver, item)
