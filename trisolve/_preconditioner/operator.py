"""The operator behind every preconditioner: two triangular solves between two permutations."""

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from .._backends.base import Backend
from .._backends.choose import backend_for
from .._data.arrays import host_bytes
from .._data.options import Options
from .._data.sparsity import inverted
from .._data.validation import as_matrix
from .._solve.operator import Inverse, with_same_options
from .._solve.pickling import VERSION, checked_state, dump_options, load_options
from .._solve.prepared import PreparedTriangle
from .._types import DType, HostArray
from . import stored
from .application import Application, application, takes_of
from .factorise import METHODS, Factors
from .structure import Structure
from .update import Refactoriser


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

    def __init__(self, contents: stored.Contents, options: Options, backend: Backend) -> None:
        (lower, upper, shift), self._recipe, self._permutations, is_fill = contents
        order = None
        if self._permutations and np.array_equal(*self._permutations):
            order = inverted(rank := self._permutations[0])
            self._permutations = rank, rank
        folded = order if backend.folds_order else None
        with backend.active():
            self._takes = takes_of(self._permutations if folded is None else None, backend)
            factors = [
                PreparedTriangle.of(factor.in_order(folded), options, backend)
                for factor in filter(None, (lower, upper))
            ]
            structure = Structure(lower.sparsity, upper.sparsity if upper else None, order, is_fill)
            self._refactoriser = Refactoriser(structure, self._recipe, factors)
            self._set_up(factors[0], factors[1] if upper else None, shift)

    def _set_up(
        self, lower: PreparedTriangle, upper: PreparedTriangle | None, shift: float | None
    ) -> None:
        super().__init__(lower.dtype, lower.sparsity.n, lower.backend)
        self._lower, self._upper, self._shift = lower, upper, shift
        self._applications: dict[tuple[Any, ...], Application] = {}
        if upper is None:
            lower.load(transpose=True, k=1)  # Now, so that no application waits for it.

    def _apply(self, b: Any, transpose: bool, conjugate: bool, out: Any = None) -> Any:
        key = transpose, conjugate, b.dtype, b.ndim == 1
        if (apply := self._applications.get(key)) is None:
            apply = self._applications[key] = application(
                self._lower, self._upper, self._takes, *key
            )
        return apply(b, out)

    def _result_dtype(self, b: DType) -> DType:
        return self._lower.result_dtype(b)

    @property
    def L(self) -> Any:
        return self._lower.triangle.to_scipy()

    @property
    def U(self) -> Any:
        return self._upper.triangle.to_scipy() if self._upper else self.L.conj().T.tocsr()

    @property
    def perm_r(self) -> HostArray | None:
        return self._permutations[0].copy() if self._permutations else None

    @property
    def perm_c(self) -> HostArray | None:
        return self._permutations[1].copy() if self._permutations else None

    @property
    def shift(self) -> float | None:
        return self._shift

    @property
    def info(self) -> dict[str, Any]:
        """A diagnostic: the bytes held, underflows, and each factor's own. Its keys may change."""
        parts = {"L": self._lower.info} | ({"U": self._upper.info} if self._upper else {})
        takes = {id(take): take for pair in self._takes for take in pair}.values()
        arrays = self._lower.arrays + (self._upper.arrays if self._upper else [])
        arrays += *takes, *(self._permutations or ()), *self._refactoriser.arrays
        return {
            "method": self._recipe.name,
            "device": self._backend.name,
            "bytes": sum(take.nbytes for take in takes) + sum(p["bytes"] for p in parts.values()),
            "host_bytes": host_bytes(arrays),
            "underflows": sum(part["underflows"] for part in parts.values()),
            **parts,
        }

    def with_values(self, A: Any) -> "Preconditioner":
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
        if self._recipe.method not in METHODS:
            raise TypeError(
                "this preconditioner was not built from a matrix; "
                f"call {self._recipe.method} with new factors"
            )
        new = type(self).__new__(type(self))
        new._recipe, new._permutations, new._takes = self._recipe, self._permutations, self._takes
        try:
            with self._backend.active():
                lower, upper, shift = self._refactoriser.prepared(as_matrix(A), self._lower.options)
                new._set_up(lower, upper, shift)
        except (LinAlgError, OverflowError) as error:
            with_same_options(error)
            raise
        new._refactoriser = self._refactoriser.shared_with(lower, upper)
        return new

    def __getstate__(self) -> dict[str, Any]:
        upper = self._upper.triangle if self._upper else None
        factors = Factors(self._lower.triangle, upper, self._shift)
        is_fill = self._refactoriser.structure.is_fill
        state = stored.dump(stored.Contents(factors, self._recipe, self._permutations, is_fill))
        return {"version": VERSION, "options": dump_options(self._lower), **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = checked_state(state)
        options = load_options(state["options"])
        Preconditioner.__init__(self, stored.load(state), options, backend_for(options))
