"""``Preconditioner``: two triangular solves inside a frame."""

from functools import partial
from typing import Any, TypeAlias

import scipy.sparse as sp
from numpy.linalg import LinAlgError

from .._backends.base import Backend
from .._backends.choose import backend_for, set_up
from .._data.arrays import on_device
from .._data.memory import arrays_in, device_bytes, host_bytes
from .._data.options import Options
from .._data.validation import as_matrix
from .._factor.factorise import Factors
from .._factor.faults import FactorError
from .._factor.frame import Frame
from .._factor.methods import METHODS
from .._factor.symbolic import Structure
from .._solve import pickling
from .._solve.operator import Inverse, say_options_are_kept
from .._solve.reading import Source
from .._solve.stages import Stage, Substitute
from .._types import ArrayLike, HostArray, Matrix
from .advice import explained
from .contents import Contents, dump, load
from .halves import Half
from .stability import refuse_unstable
from .update import LoadedFactors, Refactoriser

Around: TypeAlias = tuple[list[Stage], list[Stage]]  # The stages before the solves, and after.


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

    def __init__(
        self,
        contents: Contents,
        options: Options,
        backend: Backend,
        shared: Refactoriser | None = None,
        source: Source | None = None,
    ) -> None:
        """Call it inside ``backend.active()``. ``shared`` is for a builder that has made it.

        With the ``source`` of an incomplete LU or of SSOR, it estimates the instability.
        """
        factors, recipe, frame, structure = contents
        if shared is None:
            upper = factors.upper.sparsity if factors.upper else None
            structure = structure or Structure(factors.lower.sparsity, upper, None)
            shared = Refactoriser.of(recipe, structure, frame.folded_order(backend), backend)
        around = frame.stages(backend, shared.is_folded)
        loaded, probe = shared.load(factors, options, is_first=True, probed=source)
        self._set_up(loaded, shared, frame, around)
        if probe:
            self._set_instability(probe.instability(self.solve))

    def _set_up(
        self, loaded: LoadedFactors, shared: Refactoriser, frame: Frame, around: Around
    ) -> None:
        lower, *upper = loaded.values
        second = Substitute(upper[0]) if upper else Substitute(lower).flipped(True, True)
        super().__init__(lower.dtype, [*around[0], Substitute(lower), second, *around[1]], lower)
        self._loaded, self._shared, self._frame, self._around = loaded, shared, frame, around

    @property
    def L(self) -> sp.csr_array:
        return self._frame.unscaled(self._values.triangle.to_scipy(), 0)

    @property
    def U(self) -> sp.csr_array:
        last = self._loaded.values[-1].triangle.to_scipy()
        return self._frame.unscaled(last if self._loaded.values[1:] else last.conj().T.tocsr(), 1)

    @property
    def perm_r(self) -> HostArray | None:
        return self._frame.orders[0].copy() if self._frame.orders else None

    @property
    def perm_c(self) -> HostArray | None:
        return self._frame.orders[1].copy() if self._frame.orders else None

    @property
    def shift(self) -> float | None:
        return self._loaded.report.shift

    @property
    def info(self) -> dict[str, Any]:
        """A diagnostic: the recipe, instability, bytes, and each factor's own. Keys may change."""
        recipe, report, call = self._shared.recipe, self._loaded.report, None
        if recipe.method in METHODS:
            stored, usual = pickling.dump_options(self._values), {"scale": True, "device": "cpu"}
            options = {key: value for key, value in stored.items() if value != usual.get(key)}
            call = f"trisolve.{recipe.call(self._shared.structure.order is not None, **options)}"
        parts = {"LU"[side]: values.info for side, values in enumerate(self._loaded.values)}
        on_gpu = self._backend.name != "cpu"
        frame = sum(a.nbytes for a in arrays_in(self._around) if on_device(a) == on_gpu)
        return {
            "method": recipe.name,
            "recipe": call,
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
        if self._shared.is_folded:  # Its solves leave their vector in A's order, not in L's.
            with self._backend.active():
                into, back = self._frame.permutes(self._backend)
        first = Half(self, 0, [*self._stages[:cut], *into])
        if len(self._loaded.values) == 1 and self._frame.is_symmetric:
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
        if (method := self._shared.recipe.method) not in METHODS:
            raise TypeError(
                f"this preconditioner was not built from a matrix; call {method} with new factors"
            )
        A, options = as_matrix(A), self._values.options
        try:
            try:
                return self._with_values(A)
            except FactorError as error:
                raise explained(error, A, self._shared.recipe, options, is_update=True) from None
        except (LinAlgError, OverflowError) as error:
            say_options_are_kept(error)
            raise

    def _with_values(self, A: Matrix) -> "Preconditioner":
        with self._backend.active():
            loaded, shared, source = self._shared.factorise(A, self._values.options)
            new, frame, around = type(self).__new__(type(self)), self._frame, self._around
            if shared.structure.scales is not self._shared.structure.scales:
                frame = shared.structure.frame
                around = frame.stages(self._backend, shared.is_folded)
            new._set_up(loaded, shared, frame, around)
            if shared.recipe.may_be_unstable and self._n:
                new._set_instability(shared.gauge.estimate(new.solve, source, loaded.values[-1]))
        return new

    def _set_instability(self, found: float) -> None:
        """The last step in making an incomplete LU or SSOR. Only the former reports the figure."""
        recipe, report = self._shared.recipe, self._loaded.report
        refuse_unstable(found, self.dtype, recipe)
        if recipe.method == "ilu":
            self._loaded = self._loaded._replace(report=report._replace(instability=found))

    def __getstate__(self) -> dict[str, Any]:
        factors = [own.triangle for own in self._loaded.values]
        contents = Contents(
            Factors(factors[0], factors[1] if factors[1:] else None, self._loaded.report),
            self._shared.recipe,
            self._frame,
            self._shared.structure_on_host(),
        )
        return dump(contents) | {"options": pickling.dump_options(self._values)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.checked_state(state)
        options = Options.checked(**state["options"])
        set_up(backend_for(options), partial(Preconditioner.__init__, self, load(state), options))
