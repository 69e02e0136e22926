"""``Preconditioner``: two triangular solves between two permutations, and their stored form."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.sparse as sp
from numpy.linalg import LinAlgError

from .._backends.base import Backend
from .._backends.choose import backend_for
from .._data.memory import arrays_in, host_bytes
from .._data.options import Options
from .._data.sparsity import Permutation, inverted
from .._data.validation import as_matrix, as_permutation
from .._solve import pickling
from .._solve.analysis import Analysis, Gatherer
from .._solve.operator import Inverse, with_same_options
from .._solve.pickling import damaged
from .._solve.stages import Permute, Stage, Substitute
from .._types import ArrayLike, HostArray
from .factorise import Factors
from .methods import METHODS
from .recipe import Recipe
from .structure import Structure
from .update import Factored, Refactoriser

Permutations: TypeAlias = tuple[HostArray, HostArray] | None  # SuperLU's perm_r and perm_c.


class Contents(NamedTuple):
    """All that a preconditioner is, but for its options."""

    factors: Factors
    recipe: Recipe
    permutations: Permutations = None
    structure: Structure | None = None  # None if the factors were given.


def permutations_of(order: HostArray | None) -> Permutations:
    """``perm_r`` and ``perm_c`` for the factors of A[order][:, order]."""
    return None if order is None else (rank := inverted(order), rank)


def _permuting(
    permutations: Permutations, backend: Backend
) -> tuple[Permutation | None, list[Stage]]:
    """The permutation for the plans to follow; or else the stages before and after the solves."""
    if permutations is None:
        return None, []
    rows, columns = permutations
    into = Permutation.of(rows).inverse
    if rows is columns and backend.folds_order:
        return into, []
    into = Permutation(*map(backend.persistent, into))
    back = into.inverse
    if rows is not columns:
        back = Permutation(*map(backend.persistent, Permutation.of(columns)))
    return None, [Permute(backend, into), Permute(backend, back)]


class Preconditioner(Inverse):
    """The inverse of ``L U``, as a SciPy ``LinearOperator`` to pass as ``M=``.

    `ic`, `ilu`, `ssor` and the other builders return it; the class is for ``isinstance`` and for
    annotations. It is immutable, and can be pickled and shared between threads and streams.

    Attributes
    ----------
    L, U : scipy.sparse.csr_array
        Copies of the factors, before they are rounded to `storage`.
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

    def __init__(self, contents: Contents, options: Options, backend: Backend) -> None:
        factors, recipe, permutations, structure = contents
        if permutations and np.array_equal(*permutations):
            permutations = permutations[0], permutations[0]
        sparsities = structure.triangles if structure else [t.sparsity for t in factors.triangles]
        with backend.active():
            folded, ends = _permuting(permutations, backend)
            analyses = [Analysis(sparsity.in_order(folded), backend) for sparsity in sparsities]
            # Most preconditioners never get new values, so these gatherers are dropped.
            factored = Factored.of(factors, analyses, options, lambda _: Gatherer())
        refactoriser = Refactoriser(recipe, structure, analyses) if structure else None
        self._set_up(factored, recipe, permutations, ends, refactoriser)

    def _set_up(
        self,
        factored: Factored,
        recipe: Recipe,
        permutations: Permutations,
        ends: list[Stage],
        refactoriser: Refactoriser | None,
    ) -> None:
        lower, *upper = factored.values
        second = (
            Substitute(upper[0]) if upper else Substitute(lower, transpose=True, conjugate=True)
        )
        super().__init__(lower.dtype, [*ends[:1], Substitute(lower), second, *ends[1:]], lower)
        self._factored, self._recipe, self._permutations = factored, recipe, permutations
        self._ends, self._refactoriser = ends, refactoriser

    @property
    def L(self) -> sp.csr_array:
        return self._values.triangle.to_scipy()

    @property
    def U(self) -> sp.csr_array:
        _, *upper = self._factored.values
        return upper[0].triangle.to_scipy() if upper else self.L.conj().T.tocsr()

    @property
    def perm_r(self) -> HostArray | None:
        return self._permutations[0].copy() if self._permutations else None

    @property
    def perm_c(self) -> HostArray | None:
        return self._permutations[1].copy() if self._permutations else None

    @property
    def shift(self) -> float | None:
        return self._factored.shift

    @property
    def info(self) -> dict[str, Any]:
        """A diagnostic: the bytes held, underflows, and each factor's own. Its keys may change."""
        parts = {
            name: values.info for name, values in zip("LU", self._factored.values, strict=False)
        }
        orders = sum(array.nbytes for array in arrays_in(self._ends))
        return {
            "method": self._recipe.name,
            "device": self._backend.name,
            "bytes": orders + sum(part["bytes"] for part in parts.values()),
            "host_bytes": host_bytes(vars(self)),
            "underflows": self._factored.underflows + sum(p["underflows"] for p in parts.values()),
            **parts,
        }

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
        if self._refactoriser is None:
            raise TypeError(
                "this preconditioner was not built from a matrix; "
                f"call {self._recipe.method} with new factors"
            )
        try:
            with self._backend.active():
                refactoriser = self._refactoriser.completed_by(A := as_matrix(A))
                factored = refactoriser.factorise(A, self._values.options)
        except (LinAlgError, OverflowError) as error:
            with_same_options(error)
            raise
        new = type(self).__new__(type(self))
        new._set_up(factored, self._recipe, self._permutations, self._ends, refactoriser)
        return new

    def __getstate__(self) -> dict[str, Any]:
        recipe, (values, shift, underflows) = self._recipe, self._factored
        structure = self._refactoriser.structure if self._refactoriser else None
        triangles = [pickling.dump_triangle(own.triangle) for own in values]
        spare = structure.upper if structure and len(values) == 1 else None
        return {
            "version": pickling.VERSION,
            "options": pickling.dump_options(self._values),
            "triangles": [*triangles, None][:2],
            "upper_positions": spare
            and pickling.dump_positions(spare),  # SSOR may need them again.
            "shift": shift,
            "underflows": underflows,
            "method": recipe.method,
            "parameter": recipe.parameter,
            "permutations": self._permutations,
            "reads_lower": recipe.reads_lower,
            "fill": recipe.fill,
            "is_fill": list(structure.is_fill) if structure else [],
            "modified": recipe.modified,
            "factor_precision": None if recipe.precision is None else recipe.precision.name,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = pickling.checked_state(state)
        options = pickling.load_options(state["options"])
        Preconditioner.__init__(self, _load(state), options, backend_for(options))


def _load(state: dict[str, Any]) -> Contents:
    """The contents of a stored state, validated so that a damaged one reaches no kernel."""
    lower, upper = (stored and pickling.load_triangle(stored) for stored in state["triangles"])
    if upper and (upper.n, upper.dtype) != (lower.n, lower.dtype):
        fault = f"L has {lower.n} rows of {lower.dtype} and U has {upper.n} of {upper.dtype}"
        raise damaged(fault)
    spare = state["upper_positions"] and pickling.load_positions(state["upper_positions"])
    positions = upper.sparsity if upper else spare
    if not lower.sparsity.lower or (positions and (positions.lower or positions.n != lower.n)):
        raise damaged("its factors are not a lower and an upper triangle of one size")
    keys = "method", "parameter", "reads_lower", "fill", "modified", "factor_precision"
    with pickling.validating():
        recipe, orders = (
            Recipe.checked(*(state[key] for key in keys)),
            state["permutations"] or None,
        )
        if orders:
            rows, columns = (as_permutation(order, lower.n, "an order") for order in orders)
            orders = rows, columns
    factors = Factors(lower, upper, state["shift"], state["underflows"])
    is_fill, structure = tuple(np.asarray(mask, bool) for mask in state["is_fill"]), None
    shapes = [triangle.data.shape for triangle in factors.triangles if recipe.fill]
    fits = [mask.shape for mask in is_fill] == shapes
    if method := METHODS.get(recipe.method):
        fits &= not method.packs or (not spare and method.hermitian == (upper is None))
        fits &= not orders or np.array_equal(*orders)
        structure = Structure(lower.sparsity, positions, orders and inverted(orders[0]), is_fill)
    if not fits:
        raise damaged(f"its factors are not those of {recipe.name}")
    return Contents(factors, recipe, orders, structure)
