"""``Preconditioner``: two triangular solves inside a frame, and their stored form."""

from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.linalg import LinAlgError

from .._backends.base import Backend
from .._backends.choose import backend_for, set_up
from .._data.arrays import on_device
from .._data.indexing import inverted
from .._data.memory import arrays_in, device_bytes, host_bytes
from .._data.options import Options
from .._data.validation import as_matrix, as_permutation
from .._solve import pickling
from .._solve.operator import Inverse, say_options_are_kept
from .._solve.pickling import damaged, validating
from .._solve.stages import Stage, Substitute
from .._types import ArrayLike, HostArray
from .factorise import Factors
from .frame import Frame
from .halves import Half
from .methods import METHODS
from .parts import as_scale
from .recipe import Recipe
from .structure import Structure
from .update import LoadedFactors, Refactoriser

Around: TypeAlias = tuple[list[Stage], list[Stage]]  # The stages before the solves, and after.


class Contents(NamedTuple):
    """All that a preconditioner is, but for its options."""

    factors: Factors
    recipe: Recipe
    frame: Frame
    structure: Structure | None = None  # By default that of the factors.


class Preconditioner(Inverse):
    """The inverse of ``L U``, as a SciPy ``LinearOperator`` to pass as ``M=``.

    `ic`, `ilu`, `ssor` and the other builders return it; the class is for ``isinstance`` and for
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
    ) -> None:
        """Call it inside ``backend.active()``. ``shared`` is for a builder that has made it."""
        factors, recipe, frame, structure = contents
        if shared is None:
            upper = factors.upper.sparsity if factors.upper else None
            structure = structure or Structure(factors.lower.sparsity, upper, None)
            shared = Refactoriser.of(recipe, structure, frame.folded_order(backend), backend)
        around = frame.stages(backend, shared.is_folded)
        self._set_up(shared.load(factors, options, is_first=True), shared, frame, around)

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
        return self._loaded.shift

    @property
    def info(self) -> dict[str, Any]:
        """A diagnostic: the bytes held, underflows, and each factor's own. Its keys may change."""
        parts = {"LU"[side]: values.info for side, values in enumerate(self._loaded.values)}
        on_gpu = self._backend.name != "cpu"
        frame = sum(a.nbytes for a in arrays_in(self._around) if on_device(a) == on_gpu)
        return {
            "method": self._shared.recipe.name,
            "device": self._backend.name,
            "bytes": frame + sum(part["bytes"] for part in parts.values()),
            "device_bytes": device_bytes(vars(self)),
            "host_bytes": host_bytes(vars(self)),
            "underflows": self._loaded.underflows + sum(p["underflows"] for p in parts.values()),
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

        The ordering and the fill stay as they are. Entries that A lacks count as stored zeros, and
        ``shift="auto"`` searches afresh. The call is fastest for sorted CSR in double precision.

        Raises
        ------
        TypeError
            If the factors were given rather than computed from a matrix.
        ValueError
            If A has a nonzero outside the first matrix's pattern.
        """
        if (method := self._shared.recipe.method) not in METHODS:
            raise TypeError(
                f"this preconditioner was not built from a matrix; call {method} with new factors"
            )
        try:
            with self._backend.active():
                loaded, shared = self._shared.factorise(as_matrix(A), self._values.options)
        except (LinAlgError, OverflowError) as error:
            say_options_are_kept(error)
            raise
        new = type(self).__new__(type(self))
        new._set_up(loaded, shared, self._frame, self._around)
        return new

    def __getstate__(self) -> dict[str, Any]:
        recipe, structure = self._shared.recipe, self._shared.structure_on_host()
        values, shift, underflows = self._loaded
        triangles = [pickling.dump_triangle(own.triangle) for own in values]
        spare = structure.upper if len(values) == 1 else None  # SSOR may need a U again.
        return {
            "version": pickling.VERSION,
            "options": pickling.dump_options(self._values),
            "triangles": [*triangles, None][:2],
            "upper_positions": spare and pickling.dump_positions(spare),
            "shift": shift,
            "underflows": underflows,
            "method": recipe.method,
            "parameter": recipe.parameter,
            "permutations": self._frame.orders,
            "equilibration": self._frame.scales,
            "reads_lower": recipe.reads_lower,
            "fill": recipe.fill,
            "is_fill": list(structure.is_fill),
            "modified": recipe.modified,
            "factor_precision": None if recipe.precision is None else recipe.precision.name,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.checked_state(state)
        options = Options.checked(**state["options"])
        set_up(backend_for(options), partial(Preconditioner.__init__, self, _load(state), options))


def _load(state: dict[str, Any]) -> Contents:
    """The contents of a stored state, validated so that a damaged one reaches no kernel."""
    lower, upper = (stored and pickling.load_triangle(stored) for stored in state["triangles"])
    if upper and (upper.n, upper.dtype) != (lower.n, lower.dtype):
        raise damaged(f"L has {lower.n} rows of {lower.dtype} and U has {upper.n} of {upper.dtype}")
    spare = state["upper_positions"] and pickling.load_positions(state["upper_positions"])
    positions = upper.sparsity if upper else spare
    if not lower.sparsity.lower or (positions and (positions.lower or positions.n != lower.n)):
        raise damaged("its factors are not a lower and an upper triangle of one size")
    keys = "method", "parameter", "reads_lower", "fill", "modified", "factor_precision"
    with validating():
        recipe, orders = Recipe.checked(*(state[key] for key in keys)), state["permutations"]
        if orders:
            rows, columns = (as_permutation(order, lower.n, "an order") for order in orders)
            orders = rows, columns
        if scales := state["equilibration"]:
            rows, columns = (as_scale(side, "a scaling", lower.n) for side in scales)
            scales = rows, columns
    factors = Factors(lower, upper, state["shift"], state["underflows"])
    is_fill, structure = tuple(np.asarray(mask, bool) for mask in state["is_fill"]), None
    shapes = [triangle.data.shape for triangle in factors.triangles if recipe.fill]
    fits = [mask.shape for mask in is_fill] == shapes
    if method := METHODS.get(recipe.method):
        fits &= not method.takes_packings or (not spare and method.hermitian == (upper is None))
        fits &= not scales and (not orders or np.array_equal(*orders))
        structure = Structure(
            lower.sparsity, positions, inverted(orders[0]) if orders else None, is_fill
        )
    if not fits:
        raise damaged(f"its factors are not those of {recipe.name}")
    return Contents(factors, recipe, Frame.of(orders or None, scales or None), structure)
