"""The operator behind every preconditioner: two triangular solves between two permutations."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

from numpy.linalg import LinAlgError

from .._backends.base import Backend
from .._backends.choose import backend_for
from .._data.arrays import host_bytes
from .._data.formats import FLOAT32, DType, promote
from .._data.options import Options
from .._data.sparsity import inverted
from .._data.triangle import Triangle
from .._data.validation import as_matrix, as_permutation
from .._solve.operator import Inverse, with_same_options
from .._solve.pickling import (
    VERSION,
    checked_state,
    damaged,
    dump_options,
    dump_triangle,
    load_options,
    load_triangle,
)
from .._solve.prepared import PreparedTriangle
from ..kernels.cpu.jit import Array
from .factorise import METHODS, factorise
from .factors import Factors, Recipe


def _prepared(
    triangle: Triangle, options: Options, backend: Backend, model: PreparedTriangle | None
) -> PreparedTriangle:
    """A factor that has a model is on that one's sparsity, and shares its analysis."""
    if model is None:
        return PreparedTriangle.of(triangle, options, backend)
    model.gatherer.keeps_maps = True
    return PreparedTriangle(model.gatherer, triangle.data, triangle.dtype, options)


class Preconditioner(Inverse):
    """The inverse of ``L U``, as a SciPy ``LinearOperator`` to pass as ``M=``.

    It is immutable, and can be pickled and shared between threads and streams.

    Attributes
    ----------
    L, U : scipy.sparse.csr_array
        Copies of the factors, before they are rounded to `storage`.
    perm_r, perm_c : ndarray or None
        The permutations of `from_superlu`.
    shift : float or None
        The shift that `ic0` used.
    """

    __module__ = "trisolve._preconditioner"  # The name that pickles hold.

    def __init__(
        self,
        factors: Factors,
        recipe: Recipe,
        options: Options,
        backend: Backend,
        model: "Preconditioner | None" = None,
    ) -> None:
        lower, upper, _ = factors
        super().__init__(lower.data.dtype, lower.n, backend)
        self._recipe, self._shift = recipe, factors.shift
        with backend.active():
            self._lower: PreparedTriangle = _prepared(
                lower, options, backend, model and model._lower
            )
            self._upper: PreparedTriangle | None = None
            if upper is None:
                self._lower.load(transpose=True, k=1)  # Now, so that no application waits for it.
            else:
                self._upper = _prepared(upper, options, backend, model and model._upper)
            # For rows and for columns: what to take on the way in, and on the way out.
            self._takes: list[tuple[Any, Any]] = [
                (backend.persistent(inverted(order)), backend.persistent(order))
                for order in recipe.permutations or ()
            ]
        self._pairs = {mode: self._pair(*mode) for mode in product((False, True), repeat=2)}

    def _pair(self, transpose: bool, conjugate: bool) -> list[Callable[..., Any]]:
        """The first solve and the second."""
        if self._upper is None:  # The transpose of L L^H is its conjugate.
            conjugate ^= transpose
            return [
                partial(self._lower.solve, False, conjugate),
                partial(self._lower.solve, True, not conjugate),
            ]
        factors = (self._upper, self._lower) if transpose else (self._lower, self._upper)
        return [partial(factor.solve, transpose, conjugate) for factor in factors]

    def _apply(self, b: Any, transpose: bool, conjugate: bool, out: Any = None) -> Any:
        first, second = self._pairs[transpose, conjugate]
        if not self._takes and b.itemsize > 2:  # Neither permutation has anything to do.
            return second(first(b), out)
        takes, dtype = self._takes or [(None, None)] * 2, self._result_dtype(b.dtype)
        # The vector between the two solves may lie outside the range of a 16-bit result.
        b = self._backend.convert(b, promote(dtype, FLOAT32), take=takes[transpose][0])
        x = second(first(b))
        return self._backend.convert(x, dtype, take=takes[not transpose][1], out=out)

    def _result_dtype(self, b: DType) -> DType:
        return self._lower.result_dtype(b)

    @property
    def _factors(self) -> Factors:
        upper = self._upper.triangle if self._upper else None
        return Factors(self._lower.triangle, upper, self._shift)

    @property
    def L(self) -> Any:
        return self._lower.triangle.to_scipy()

    @property
    def U(self) -> Any:
        return self._upper.triangle.to_scipy() if self._upper else self.L.conj().T.tocsr()

    @property
    def perm_r(self) -> Array | None:
        return self._recipe.permutations[0].copy() if self._recipe.permutations else None

    @property
    def perm_c(self) -> Array | None:
        return self._recipe.permutations[1].copy() if self._recipe.permutations else None

    @property
    def shift(self) -> float | None:
        return self._shift

    @property
    def info(self) -> dict[str, Any]:
        """A diagnostic: the bytes held, underflows, and each factor's own. Its keys may change."""
        parts = {"L": self._lower.info} | ({"U": self._upper.info} if self._upper else {})
        takes = [take for pair in self._takes for take in pair]
        factors = self._lower.arrays + (self._upper.arrays if self._upper else [])
        return {
            "method": self._recipe.method,
            "device": self._backend.name,
            "bytes": sum(take.nbytes for take in takes) + sum(p["bytes"] for p in parts.values()),
            "host_bytes": host_bytes([*factors, *takes, *(self._recipe.permutations or ())]),
            "underflows": sum(part["underflows"] for part in parts.values()),
            **parts,
        }

    def with_values(self, A: Any) -> "Preconditioner":
        """Factorise a matrix of the same pattern in the same way, sharing this one's analysis.

        Entries that A lacks count as stored zeros, and ``shift="auto"`` searches afresh.

        Raises
        ------
        TypeError
            If the factors were given rather than computed from a matrix.
        ValueError
            If A has a nonzero outside the pattern.
        """
        recipe, options = self._recipe, self._lower.options
        if recipe.method not in METHODS:
            raise TypeError(
                "this preconditioner was not built from a matrix; "
                f"call {recipe.method} with new factors"
            )
        try:
            factors = factorise(as_matrix(A), recipe, self._factors)
            return Preconditioner(factors, recipe, options, self._backend, self)
        except (LinAlgError, OverflowError) as error:
            with_same_options(error)
            raise

    def __getstate__(self) -> dict[str, Any]:
        lower, upper, shift = self._factors
        return {
            "version": VERSION,
            "triangles": [dump_triangle(lower), upper and dump_triangle(upper)],
            "shift": shift,
            "options": dump_options(self._lower),
            "method": self._recipe.method,
            "parameter": self._recipe.parameter,
            "permutations": self._recipe.permutations,
            "reads_lower": self._recipe.reads_lower,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = checked_state(state)
        options = load_options(state["options"])
        lower, upper = (stored and load_triangle(stored) for stored in state["triangles"])
        if upper and (upper.n, upper.dtype) != (lower.n, lower.dtype):
            raise damaged(
                f"L has {lower.n} rows of {lower.dtype} and U has {upper.n} of {upper.dtype}"
            )
        if not lower.sparsity.lower or (upper and upper.sparsity.lower):
            raise damaged("its factors are not a lower and an upper triangle")
        if orders := state["permutations"]:
            rows, columns = orders
            orders = (
                as_permutation(rows, lower.n, "perm_r"),
                as_permutation(columns, lower.n, "perm_c"),
            )
        recipe = Recipe(state["method"], state["parameter"], orders, state["reads_lower"])
        factors = Factors(lower, upper, state["shift"])
        Preconditioner.__init__(self, factors, recipe, options, backend_for(options))
