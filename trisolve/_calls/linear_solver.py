"""``linsolve`` and ``LinearSolver``: any square system, solved to a tolerance or not at all."""

import os
import threading
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .._backends.choose import backend_for
from .._data.arrays import like
from .._data.formats import FLOAT32, promote
from .._data.options import Options, check_callback
from .._data.validation import as_matrix
from .._data.vectors import as_columns, as_mode, as_out
from .._krylov.operands import Given
from .._ladder.upkeep import Upkeep
from .._refine.backward_error import check_same_shape
from .._refine.tolerance import Equations
from .._solve import pickling
from .._solve.algebra import Operator
from .._solve.keys import register
from .._solve.operator import Inverse, copy_into, public_name, scipy_fields
from .._solve.reading import Source, read_matrix
from .._types import Array, ArrayLike, DType, Matrix, Mode, Out
from .report import ConvergenceError, Report
from .solving import Callback, Settings, Solve

_AS_IS = False, False


class LinearSolver(Operator):
    """Solves with one square matrix after another, and keeps the preconditioner between them.

    It is a ``LinearOperator`` for the inverse of A, and can be pickled. It holds a copy of A. It
    changes as it is used, so calls from several threads take turns.

    Parameters
    ----------
    A, M, rtol, maxiter, method
        See `linsolve`.
    precision, storage, scale
        Those of the M that it builds if none is given; see `TriangularSolver`.
    device, threads
        Where it iterates. By default that is where M is, if M is one of trisolve's, and else where
        A lives.

    Attributes
    ----------
    M
        The preconditioner in use. If none was given, it changes as the solver is used, and is None
        where none can be built. That for least squares is an operator of SciPy's, on the host.
    report : Report or None
        The record of the last solve, whether it returned or raised `ConvergenceError`. It has
        ``method``, ``steps``, ``residual``, ``history``, ``recipes``, ``reason`` and ``notes``.

    Examples
    --------
    >>> S = trisolve.LinearSolver([[4.0, 1.0], [1.0, 3.0]])
    >>> S.solve([6.0, 7.0]), S.report.method
    (array([1., 2.]), 'cg')
    >>> S.update([[4.0, 1.0], [2.0, 3.0]])
    >>> S @ np.array([6.0, 8.0]), S.report.method
    (array([1., 2.]), 'gmres')
    """

    __module__ = "trisolve"  # The name that pickles hold.
    _copies = True  # Whether it outlives the call that gives it A.

    def __init__(
        self,
        A: ArrayLike,
        M: Any = None,
        *,
        rtol: float | None = None,
        maxiter: int | None = None,
        method: str | None = None,
        precision: DTypeLike | None = None,
        storage: DTypeLike | None = None,
        scale: bool = True,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        options, matrix = Options.checked(precision, storage, scale, device, threads), as_matrix(A)
        self._settings = Settings.checked(rtol, maxiter, method)
        if M is not None and (precision, storage, scale) != (None, None, True):
            raise ValueError(
                "precision, storage and scale are for the M that is built if none is given, and M "
                "is used as it is; pass them to M's builder"
            )
        place = options
        if isinstance(M, Inverse):
            device = options.device or M._backend.name
            place = replace(options, device=device, threads=threads or M._values.options.threads)
        self._backend, self._n = backend_for(place, matrix), matrix.shape[0]
        if not (options.device or isinstance(M, Inverse)):
            options = replace(options, device=self._backend.name.partition(":")[0])
        self._options, self._turn = options, (os.getpid(), threading.RLock())
        self.report: Report | None = None
        with self._backend.active():
            given = None if M is None else Given(M, matrix.shape, self._backend)
            self._upkeep = Upkeep(given, replace(options, device=self._backend.name))
            self._take(self._read(matrix))
        register(self, self._n)

    def _in_turn(self) -> Any:
        """The lock of its calls. A forked child gets a new one, since it lacks the holder."""
        if self._turn[0] != os.getpid():
            self._turn = os.getpid(), threading.RLock()
        return self._turn[1]

    def _read(self, matrix: Matrix) -> Source:
        return read_matrix(matrix, self._backend).fetched_by(self._backend)

    def _take(self, source: Source) -> None:
        source = source.copied() if self._copies else source
        # Now, since a GPU's wait for this also puts the copies before any other stream's work.
        equations = {_AS_IS: Equations(self._backend, source)} if self._n else {}
        self._source, self._equations = source, equations
        self.__dict__.update(scipy_fields(promote(source.dtype, FLOAT32), self._n))

    def update(self, A: ArrayLike) -> None:
        """Take the next matrix of a Newton or time loop: any of the same shape, on any pattern.

        The next solve keeps M, refactorises it or builds anew, whichever is forecast to cost least.
        A given M is only ever kept or refactorised, and the object that was given is never changed.
        A matrix that equals the present one changes nothing.

        Raises
        ------
        ValueError
            If A has another shape. The solver is then as it was.
        """
        if (matrix := as_matrix(A)).shape[0] != self._n:
            raise ValueError(
                f"A has shape {matrix.shape} and the solver has {self._n} rows; make a new "
                "LinearSolver for it"
            )
        with self._in_turn(), self._backend.active():
            old, new = self._source, self._read(matrix)
            if (is_on_pattern := new.has_positions_of(old)) and new.has_values_of(old):
                return
            self._take(new)
            if self._n:
                self._upkeep.note_change(old, self._equations[_AS_IS], is_on_pattern)

    @property
    def M(self) -> Any:
        with self._in_turn(), self._backend.active():
            given = self._upkeep.given
            if given or not self._n:
                return given and given.M
            return self._upkeep.operator(self._equations[_AS_IS])

    def solve(
        self,
        b: ArrayLike,
        trans: str = "N",
        *,
        x0: ArrayLike | None = None,
        callback: Callback | None = None,
        out: Out = None,
    ) -> Array:
        """Solve ``A x = b``, or the same with the transpose or the adjoint of A.

        Parameters
        ----------
        b, x0, callback
            See `linsolve`.
        trans : {"N", "T", "H"}
            M is transposed along with A, so another library's needs ``rmatvec``.
        out : ndarray, optional
            A writable array of x's kind, shape and dtype, in any layout. It may be b or `x0`. An
            error leaves it untouched.

        Returns
        -------
        x : ndarray
            `out`, or a new NumPy or CuPy array of b's kind and shape.

        Raises
        ------
        ConvergenceError
            If it finds no right x.
        """
        return self._solve(b, as_mode(trans), x0, callback, out)

    def _solve(
        self, b: ArrayLike, mode: Mode, x0: ArrayLike | None, callback: Callback | None, out: Out
    ) -> Array:
        check_callback(callback)
        b, backend = as_columns(b, self._n), self._backend
        if x0 is not None:
            check_same_shape(x0 := as_columns(x0, self._n, "x0"), b, "x0")
        with self._in_turn(), backend.active():
            dtype = promote(promote(self._source.dtype, FLOAT32), b.dtype)
            target = None if out is None else as_out(out, b, dtype)
            self._refuse_complex(dtype, x0)
            if not b.size:
                self.report = Report("none", 0, 0.0, [], [], "converged")
                return like(b, np.empty(b.shape, dtype)) if out is None else out
            A = self._equations_for(mode)
            solve = Solve(A, self._equations[_AS_IS], self._upkeep, self._settings, dtype)
            message, self.report = solve.run(b, x0, callback), solve.report
            if message:
                raise ConvergenceError(message, like(b, solve.x), self.report)
            if target is None:
                return like(b, solve.x)
            copy_into(target, solve.x)
        return out

    def _refuse_complex(self, dtype: DType, x0: Array | None) -> None:
        for name, operand in ("M", self._upkeep.given), ("x0", x0):
            if operand is not None and operand.dtype.kind == "c" != dtype.kind:
                raise TypeError(
                    f"{name} is complex, and A and b are real, as x would be; pass b + 0j"
                )

    def _equations_for(self, mode: Mode) -> Equations:
        mode = mode[0], mode[1] and self._source.dtype.kind == "c"
        if mode not in self._equations:
            self._equations[mode] = Equations(self._backend, self._source, mode)
        return self._equations[mode]

    def _times(self, x: Array, trans: str = "N") -> Array:
        return self.solve(x, trans)

    def _transpose(self) -> Operator:
        return self._flipped((True, False))

    def _adjoint(self) -> Operator:
        return self._flipped((True, True))

    def _flipped(self, mode: Mode) -> Operator:
        return _Flipped(self, mode) if any(mode) else self

    def __getstate__(self) -> dict[str, Any]:
        with self._in_turn(), self._backend.active():
            return self._upkeep.dump() | {
                "version": pickling.VERSION,
                "A": pickling.dump_matrix(self._source),
                "is_own": self._upkeep.is_own,
                "settings": self._settings._asdict(),
                "options": pickling.plain_options(self._options),
                "report": self.report and asdict(self.report),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.checked_state(state)
        with pickling.validating():
            source, M = pickling.load_matrix(state["A"]), None if state["is_own"] else state["M"]
            keywords = state["settings"] | state["options"]
            LinearSolver.__init__(self, source.to_scipy(), M, **keywords)
            with self._backend.active():
                if source.dtype != self._source.dtype:  # Its values were stored in a wider one.
                    self._take(self._source._replace(dtype=source.dtype))
                if self._n:
                    self._upkeep.load(state, self._equations[_AS_IS])
        self.report = state["report"] and Report(**state["report"])


class _Flipped(Operator):
    """The transpose, conjugate or adjoint of a solver, whatever matrix that has by then."""

    def __init__(self, base: LinearSolver, mode: Mode) -> None:
        super().__init__(base.dtype, base.shape)
        self._base, self._mode = base, mode

    # It follows the solver's updates, so the value that SciPy's constructor sets is dropped.
    dtype = property(lambda self: self._base.dtype, lambda *_: None)

    def _of_base(self, trans: str) -> Mode:
        transpose, conjugate = as_mode(trans)
        return self._mode[0] ^ transpose, self._mode[1] ^ conjugate

    def _times(self, x: Array, trans: str = "N") -> Array:
        return self._base._solve(x, self._of_base(trans), None, None, None)

    def _transpose(self) -> Operator:
        return self._base._flipped(self._of_base("T"))

    def _adjoint(self) -> Operator:
        return self._base._flipped(self._of_base("H"))

    def __reduce__(self) -> tuple[Any, ...]:
        return public_name(self._mode), (self._base,)


class _OneShot(LinearSolver):
    _copies = False


def linsolve(
    A: ArrayLike,
    b: ArrayLike,
    M: Any = None,
    *,
    x0: ArrayLike | None = None,
    rtol: float | None = None,
    maxiter: int | None = None,
    method: str | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Array:
    """Solve ``A x = b`` by a preconditioned Krylov method. It returns a right x, or raises.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
        Real or complex. It may be singular, if the system has a solution.
    b : array_like, shape (n,) or (n, k)
        The columns are solved one after another.
    M : LinearOperator or matrix, optional
        An approximate inverse of A; it need not be linear. trisolve's own, and a diagonal matrix,
        are the fastest. By default it starts from A's diagonal, and builds incomplete or exact
        factors where a forecast says that they pay.
    x0 : array_like, optional
        The first guess, of b's shape. It is not changed, and a zero column of b ignores it.
    rtol : float, optional
        By default 1e-8, or 1e-5 if x is in single precision. The true residual is at most this
        share of b in the 2-norm, and also with each row at its own scale. Where rounding puts that
        out of reach, x is as good as its format allows.
    maxiter : int, optional
        The most steps for a column. By default 10 n, but from 1,000 to 100,000.
    method : {"cg", "gmres", "bicgstab"}, optional
        By default "cg" if A and M are Hermitian, and else "gmres", or "bicgstab" with a weak M of
        its own. A method that breaks down or ceases to gain, as "cg" does on an indefinite A, hands
        over to "gmres".
    callback : callable, optional
        Called as ``callback(x)`` after each step, with a new array of b's kind and shape. It
        changes no result, but a GPU then waits at every step.
    **options
        `precision`, `storage`, `scale`, `device` and `threads`; see `LinearSolver`.

    Returns
    -------
    x : ndarray
        A new NumPy or CuPy array of b's kind and shape. Its dtype is the promotion of A's, b's and
        float32.

    Raises
    ------
    ConvergenceError
        If it finds no right x, or A, b or `x0` has a NaN or an Inf.

    Examples
    --------
    >>> A = scipy.sparse.csr_array([[4.0, 1.0], [2.0, 5.0]])
    >>> trisolve.linsolve(A, [6.0, 12.0])
    array([1., 2.])
    >>> trisolve.linsolve(A, [6.0, 12.0], trisolve.ilu0(A), method="bicgstab")
    array([1., 2.])
    """
    solver = _OneShot(A, M, rtol=rtol, maxiter=maxiter, method=method, **options)
    return solver.solve(b, x0=x0, callback=callback)
