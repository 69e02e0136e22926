"""The ladder's exact factors: forecasting their size, and SciPy's ``splu``, on the host."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from numpy.linalg import LinAlgError
from scipy.sparse.linalg import LinearOperator, splu

from .._data.arrays import to_host
from .._data.indexing import inverted, taken
from .._factor.budget import Budget, OverBudgetError
from .._factor.faults import Cause, FactorError
from .._factor.matching import match
from .._factor.orderings import Elimination, by_minimum_degree, pattern_of
from .._krylov.operands import Given
from .._preconditioner.given import from_superlu
from .._types import HostArray
from .rungs import LEAST_SQUARES, SPLU, SWAPPING
from .subject import ILU, MATCHED, Subject

_SHIFT = 1e-10  # For a singular A, as a share of each row's size.
_TINY = 1e-8  # A diagonal entry that is no pivot, once A is equilibrated; and what is added to it.
_LONG_ROW = 100
_ON_THE_DIAGONAL: dict[str, Any] = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}


class Size(NamedTuple):
    """Of exact factors: the entries of L and U, and the products that L alone takes."""

    entries: float
    products: float

    @classmethod
    def of(cls, elimination: Elimination) -> "Size":
        return cls(2 * float(elimination.entries), float(elimination.products))

    @classmethod
    def guessed(cls, n: int, nnz: int) -> "Size":
        """As for a mesh in a plane. Most other graphs fill in more, so this errs toward hope."""
        return cls(0.25 * n**0.3 * nnz + nnz, 0.9 * n**0.5 * nnz)

    @property
    def by_superlu(self) -> float:
        return 1e5 + 26 * self.entries + 0.3 * self.products

    @property
    def by_dropping(self) -> float:
        return 40 * self.entries + 1.5 * self.products


def _size_with_swaps(matrix: sp.csr_array, budget: Budget) -> Size:
    """Whatever rows are swapped, L and U each lie within the Cholesky factor of A^T A.

    Dense rows are left out, as SuperLU's own ordering leaves them.
    """
    n, lengths = matrix.shape[0], np.diff(matrix.indptr).astype(float)
    is_kept = lengths <= 10 * np.sqrt(n)
    if (cliques := float((lengths[is_kept & (lengths > _LONG_ROW)] ** 2).sum())) > budget.entries:
        return Size(cliques, cliques)  # A^T A itself would not fit.
    pattern = pattern_of(matrix)[is_kept]
    return Size.of(by_minimum_degree(pattern.T.tocsr() @ pattern, budget))


def _augmented(subject: Subject) -> tuple[sp.csr_array, HostArray]:
    """[[s I, B], [B^H, -s I]] is regular for any B, here A over its rows' sizes; and those."""
    source = subject.A.source
    A, sizes = source._replace(data=source.in_double()).to_scipy(), to_host(subject.A.sizes)
    B, shift = sp.diags_array(1 / sizes) @ A, _SHIFT * sp.eye_array(subject.n)
    return sp.block_array([[shift, B], [B.conj().T, -shift]], format="csr"), sizes


def size_of(subject: Subject, rung: int) -> Size:
    """The forecast for the exact factors that a rung has or approaches."""
    with subject.budget(subject.most_entries) as budget:
        if rung == LEAST_SQUARES:
            return _size_with_swaps(_augmented(subject)[0], budget)
        if rung == SWAPPING:
            return _size_with_swaps(subject.source(True).to_scipy(), budget)
        if not (subject.is_weak() and subject.is_lopsided()):
            return Size.of(subject.unmatched.elimination(budget))
        if rung == SPLU:
            raise FactorError("its pivots cannot stay on the diagonal", Cause.PIVOT)
        return Size.of(subject.prepared(MATCHED).elimination(budget))


class Factorisation(LinearOperator):
    """The inverse of a matrix in double precision, as SuperLU applies it. It needs no plan.

    Unless it ``swaps`` rows, the pivots stay on the diagonal, so that the fill is as forecast. With
    no ``order``, SuperLU finds one.
    """

    def __init__(self, matrix: sp.csr_array, order: HostArray | None, swaps: bool) -> None:
        super().__init__(matrix.dtype, matrix.shape)
        self.order, self._rank = order, None if order is None else inverted(order)
        self.swaps, ordering = swaps, "COLAMD" if swaps else "MMD_AT_PLUS_A"
        if self._rank is not None:
            rows, ordering = matrix[order], "NATURAL"
            arrays = rows.data, taken(self._rank, rows.indices), rows.indptr
            matrix = sp.csr_array(arrays, rows.shape)
        try:
            self._lu = splu(matrix.tocsc(), ordering, **({} if swaps else _ON_THE_DIAGONAL))
        except (RuntimeError, MemoryError) as error:
            raise FactorError(f"SuperLU raised {error!r}", Cause.PIVOT) from None
        self.entries: int = self._lu.nnz

    def _solved(self, b: HostArray, trans: str) -> HostArray:
        if self._rank is None:
            return self._lu.solve(b, trans)
        return self._lu.solve(b[self.order], trans)[self._rank]

    def _applied(self, b: HostArray, trans: str) -> HostArray:
        if b.dtype.kind == "c" != self.dtype.kind:
            return self._applied(b.real, trans) + 1j * self._applied(b.imag, trans)
        return self._solved(b.reshape(-1), trans)

    def _matvec(self, b: HostArray) -> HostArray:
        return self._applied(b, "N")

    def _rmatvec(self, b: HostArray) -> HostArray:
        return self._applied(b, "H")

    @property
    def parts(self) -> Any:
        """What ``from_superlu`` takes."""
        lu, rank = self._lu, slice(None) if self._rank is None else self._rank
        return SimpleNamespace(L=lu.L, U=lu.U, perm_r=lu.perm_r[rank], perm_c=lu.perm_c[rank])


class _PseudoInverse(Factorisation):
    """It gives the x that minimises |B x - b / sizes|^2 + s^2 |x|^2, however singular A is."""

    def __init__(self, subject: Subject) -> None:
        matrix, self._sizes = _augmented(subject)
        super().__init__(matrix, None, swaps=True)
        self.shape = subject.n, subject.n

    def _solved(self, b: HostArray, trans: str) -> HostArray:
        n, zeros = len(b), np.zeros(len(b))
        if trans == "N":
            return self._lu.solve(np.r_[b / self._sizes, zeros])[n:]
        return self._lu.solve(np.r_[zeros, b])[:n] / self._sizes


def _refuse_singular_pattern(subject: Subject) -> None:
    """SuperLU can crash on one."""
    if subject.traits.has_zero and not subject.is_matched:
        with suppress(LinAlgError, OverBudgetError), subject.budget() as budget:
            match(subject.source(True), budget)
            return
        raise FactorError("no order of the rows was found that fills the diagonal", Cause.PIVOT)


def factorisation(subject: Subject, rung: int, order: HostArray | None) -> Given:
    """``order`` is that of an earlier matrix on the same pattern."""
    if rung == LEAST_SQUARES:
        return subject.given(_PseudoInverse(subject), is_hermitian=False, is_exact=True)
    source = subject.source(True)
    matrix = source._replace(data=source.in_double()).to_scipy()
    if swaps := rung == SWAPPING or (subject.is_small and subject.may_be_weak):
        _refuse_singular_pattern(subject)
    if swaps or subject.is_small:
        order = None
    else:
        order = subject.unmatched.order("amd") if order is None else order
        if subject.is_weak():  # The sign suits a saddle point whose first block is positive.
            own = subject.prepared(ILU)
            rows, columns = own.scales or (1, 1)
            matrix = matrix - sp.diags_array(_TINY * (own.diagonal < _TINY) / rows / columns)
    if subject.traits.is_floating:
        shifts = np.copysign(_SHIFT * to_host(subject.A.sizes), matrix.diagonal().real)
        matrix = matrix + sp.diags_array(shifts)
    lu = Factorisation(matrix, order, swaps)
    return subject.given(lu, is_hermitian=subject.A.is_hermitian, is_exact=True)


def planned(subject: Subject, lu: Factorisation) -> Given:
    return subject.given(from_superlu(lu.parts, **vars(subject.options)), is_exact=True)
