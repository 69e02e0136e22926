"""``Preconditioner``: two triangular solves inside a frame."""

from functools import partial
from typing import Any

import scipy.sparse as sp
from numpy.linalg import LinAlgError

from .._backends.base import Record
from .._backends.choose import backend_for, ops_for, set_up
from .._data.arrays import moved, on_device, to_host
from .._data.memory import arrays_in, device_bytes, host_bytes
from .._data.options import Options
from .._data.triangle import check_size
from .._data.validation import as_matrix
from .._factor.factors import Factors
from .._factor.faults import FactorError
from .._solve import pickling
from .._solve.operator import Inverse, say_options_are_kept
from .._solve.stages import Around, Stage, Substitute, around
from .._types import ArrayLike, HostArray, Matrix
from .advice import explained
from .build import from_lower, from_structure
from .halves import Half
from .stability import estimate, refuse_unstable
from .stored import dump, load
from .update import Update


class Preconditioner(Inverse):
    """The inverse of ``L U``, as a SciPy ``LinearOperator`` to pass as ``M=``.

    `preconditioner`, `ic` and the other builders return it; the class is for ``isinstance`` and for
    annotations. It is immutable, and can be pickled and shared between threads and streams.

    Attributes
    ----------
    L, U : scipy.sparse.csr_array
        Copies of the factors, before they are rounded to `storage`. Any D and any scaling are
        inside them, so ``L @ U`` stands for A as `perm_r` and `perm_c` permute it.
    perm_r, perm_c : ndarray or None
        The row and the column of ``L U`` that each of A's becomes, as in SuperLU. An ordering
        ``perm`` is ``numpy.argsort(perm_c)``.
    shift : float or None
        The shift that `ic` used.

    Examples
    --------
    >>> isinstance(trisolve.ic0([[4, 2], [2, 5]]), trisolve.Preconditioner)
    True
    """

    __module__ = "trisolve._preconditioner"  # The name that pickles hold.

    def __init__(self, update: Update, previous: "Preconditioner | None" = None) -> None:
        """``previous`` is the one whose ``with_values`` was called. Unstable factors raise."""
        self._updater, self._factors, source, pivots = update
        structure, plans = self._updater.structure, self._updater.plans
        lower, upper, report = self._factors
        self._frame, self._recipe = structure.frame, structure.recipe
        with plans.backend.active():
            if previous and previous._frame is self._frame:
                self._around: Around = previous._around
            else:
                orders = None if plans.is_folded else self._frame.orders
                self._around = around(plans.backend, orders, self._frame.scales)
            second = Substitute(upper) if upper else Substitute(lower).flipped(True, True)
            stages = [*self._around[0], Substitute(lower), second, *self._around[1]]
            super().__init__(lower.dtype, stages, lower)
            if source and self._recipe.may_be_unstable and self._n:
                found, probe = estimate(self.solve, source, structure, pivots, self._updater.probe)
                refuse_unstable(found, self.dtype, self._recipe)
                if previous and probe is not self._updater.probe:
                    self._updater.probe = ops_for(probe).persistent(probe)
                if self._recipe.method == "ilu":  # SSOR does not report the figure.
                    self._factors = Factors(lower, upper, report._replace(instability=found))

    @property
    def L(self) -> sp.csr_array:
        return self._frame.unscaled(self._values.triangle.to_scipy(), 0)

    @property
    def U(self) -> sp.csr_array:
        last = self._factors.parts[-1].triangle.to_scipy()
        return self._frame.unscaled(last if self._factors.upper else last.conj().T.tocsr(), 1)

    @property
    def perm_r(self) -> HostArray | None:
        return orders[0].rank.copy() if (orders := self._on_host(self._frame).orders) else None

    @property
    def perm_c(self) -> HostArray | None:
        return orders[1].rank.copy() if (orders := self._on_host(self._frame).orders) else None

    @property
    def shift(self) -> float | None:
        return self._factors.report.shift

    @property
    def _call(self) -> str | None:
        """The call that builds it, unless the factors were given."""
        if self._recipe.is_given:
            return None
        stored, usual = pickling.dump_options(self._values), {"scale": True, "device": "cpu"}
        options = {key: value for key, value in stored.items() if value != usual.get(key)}
        return f"trisolve.{self._recipe.call(self._frame, **options)}"

    @property
    def _is_hermitian(self) -> bool:
        """Whether it is built as Hermitian positive definite."""
        return not self._factors.upper and self._frame.is_symmetric

    @property
    def info(self) -> dict[str, Any]:
        """A diagnostic: the recipe, instability, bytes, and each factor's own. Keys may change."""
        recipe, report = self._recipe, self._factors.report
        parts = {"LU"[side]: values.info for side, values in enumerate(self._factors.parts)}
        on_gpu = self._backend.name != "cpu"
        frame = sum(a.nbytes for a in arrays_in(self._around) if on_device(a) == on_gpu)
        return {
            "method": recipe.name,
            "recipe": self._call,
            "instability": report.instability,
            "replaced_pivots": report.replaced,
            "device": self._backend.name,
            "bytes": frame + sum(part["bytes"] for part in parts.values()),
            "device_bytes": device_bytes(vars(self)),
            "host_bytes": host_bytes(vars(self)),
            "underflows": report.underflows + sum(p["underflows"] for p in parts.values()),
            **parts,
        }

    def split(self) -> tuple[Inverse, Inverse]:
        """Return two operators with ``M @ b == second @ (first @ b)``. They share M's memory.

        Returns
        -------
        first : LinearOperator
            It scales and permutes the rows, and solves with L.
        second : LinearOperator
            It does the rest. Where M is built as Hermitian positive definite it is ``first.H``, so
            for white noise z, ``second @ z`` has covariance M.

        Examples
        --------
        >>> first, second = trisolve.ic0([[4, 2], [2, 5]]).split()
        >>> first @ np.array([6.0, 7.0]), second @ np.array([3.0, 2.0])
        (array([3., 2.]), array([1., 1.]))
        """
        cut, into, back = len(self._around[0]) + 1, list[Stage](), list[Stage]()
        if self._updater.plans.is_folded:  # They leave their vector in A's order, not in L's.
            orders = self._on_host(self._frame).orders
            with self._backend.active():
                into, back = around(self._backend, orders)
        first = Half(self, 0, [*self._stages[:cut], *into])
        if self._is_hermitian:
            return first, first.H
        return first, Half(self, 1, [*back, *self._stages[cut:]])

    def with_values(self, A: ArrayLike) -> "Preconditioner":
        """Factorise a matrix of the same pattern in the same way, sharing this one's analysis.

        The matching, the ordering and the factors' pattern stay as they are. Entries
        that A lacks count as stored zeros, and ``shift="auto"`` searches afresh. The call is
        fastest for sorted CSR in double precision.

        Raises
        ------
        TypeError
            If the factors were given rather than computed from a matrix.
        ValueError
            If A has a nonzero outside the first matrix's pattern.
        numpy.linalg.LinAlgError
            If the new factors break down, or are too unstable to use. This one stays usable.
        """
        if self._recipe.is_given:
            raise TypeError(
                "this preconditioner was not built from a matrix; "
                f"call {self._recipe.method} with new factors"
            )
        A, options = as_matrix(A), self._values.options
        try:
            try:
                return Preconditioner(self._update(A), self)
            except FactorError as error:
                raise explained(error, A, self._recipe, options, is_update=True) from None
        except (LinAlgError, OverflowError) as error:
            say_options_are_kept(error)
            raise

    def _update(self, A: Matrix) -> Update:
        check_size(self._updater.structure.lower, A.shape[0])
        if self._recipe.method == "ssor" and not self._updater.structure.upper:
            structure, options = self._on_host(self._updater.structure), self._values.options
            return set_up(self._backend, partial(from_lower, A, structure, options))
        with self._backend.active():
            return self._updater.update(A)

    def _on_host(self, record: Record) -> Record:
        if not any(map(on_device, arrays_in(record))):
            return record
        with self._backend.active(), self._backend.setup_stream():
            return moved(record, to_host)

    def __getstate__(self) -> dict[str, Any]:
        factors = self._factors.each(lambda values: values.triangle)
        options = pickling.dump_options(self._values)
        return dump(self._on_host(self._updater.structure), factors) | {"options": options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.checked_state(state)
        options = Options.checked(**state["options"])
        build = partial(from_structure, *load(state), None, options)
        set_up(backend_for(options), build, partial(Preconditioner.__init__, self))
