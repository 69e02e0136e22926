"""Refusing given factors that follow another convention than their arguments say.

With A, their product is compared with it, on A's own entries so that incomplete factors pass.
Without A, only the mistakes that the factors themselves betray can be refused.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import scipy.sparse as sp
from numpy.linalg import LinAlgError

from .._data.arrays import to_host
from .._data.formats import component, limits
from .._data.noise import with_random_signs
from .._data.sparsity import rows_of
from .._data.triangle import Triangle
from .._data.validation import as_matrix, canonical
from .._factor.factors import Factors, pivots_of
from .._factor.frame import Frame
from .._factor.validation import has_nonzero
from .._types import Array, ArrayLike, HostArray, Matrix

_INCOMPLETE = 0.25  # The share of A's entries that dropping may miss, in the mean of the rows.
_COMPLETE, _SHIFT = 1e-3, 0.02  # If nothing was dropped: beside the diagonal and on it, in any row.
_CANCELS = 0.02  # The share of the rows in which complete factors may lack an entry that is zero.
_BETTER = 10  # A convention that fits so many times better is the one that was used.
_SPREAD_ROWS, _WORST_ROWS = 240, 16  # Those that are compared.
_FEW = 8  # The pivots that are fetched first.

Side = TypeVar("Side")


class Arguments(NamedTuple):
    """Those of ``from_factors`` that make the factors."""

    L: Matrix
    U: ArrayLike | None
    D: ArrayLike | None
    unit: bool


def _roundoff(array: Array) -> float:
    return float(limits(component(array.dtype)).eps)


def _pivots(factor: Triangle, count: int | None = None) -> HostArray:
    return to_host(pivots_of(factor.sparsity, factor.data)[:count])


def _is_diagonal(factor: Triangle) -> bool:
    """Stored zeros do not count."""
    is_off = factor.sparsity.indices != rows_of(factor.sparsity)
    return not has_nonzero(factor.data, is_off.nonzero()[0])


def refuse_likely_mistakes(factors: Factors[Triangle], diagonal: HostArray | None) -> None:
    """For L and U before D is multiplied into them."""
    lower, upper, *_ = factors
    if diagonal is None:
        is_like_d = upper and _is_diagonal(upper) and (_pivots(upper) != 1).any()
        if is_like_d and not _is_diagonal(lower):
            raise ValueError(
                "U is diagonal, so it is probably the D of L D L^H; pass from_factors(L, D=D), or "
                "if A is L times that diagonal, pass A= too"
            )
        return
    slack = 4 * max(_roundoff(lower.data), _roundoff(diagonal))
    is_packed = not np.allclose(diagonal, 1, slack, 0) and all(
        np.allclose(_pivots(lower, count), diagonal[:count], slack, 0) for count in (_FEW, None)
    )
    if is_packed and not (upper and _is_diagonal(lower)):
        raise ValueError(
            "L's diagonal equals D, so L is probably packed with it; pass unit_diagonal=True, or "
            "if L's diagonal does count, pass A= too"
        )
    is_complex = (abs(diagonal.imag) > slack**0.5 * abs(diagonal)).any()
    if is_complex and not upper and lower.dtype.kind == "c" and to_host(lower.data).imag.any():
        raise ValueError(
            "D is not real, so these are not the factors L D L^H of a Hermitian matrix; pass "
            "U=L.T for a complex symmetric one, or U=L.T.conj() if that is meant"
        )


def _in_scipy(factors: Factors[Triangle]) -> tuple[sp.csr_array, sp.sparray]:
    lower = factors.lower.to_scipy(copy=False)
    return lower, factors.upper.to_scipy(copy=False) if factors.upper else lower.T.conj(copy=False)


def _framed(A: sp.csr_array, frame: Frame, rows: HostArray) -> sp.csr_array:
    """These rows of the matrix that the factors stand for."""
    rows = frame.orders[0].order[rows] if frame.orders else rows
    part = A[rows]
    data, columns = part.data, part.indices
    if frame.scales:
        data = data * frame.scales[0][rows][rows_of(part)] * frame.scales[1][columns]
    columns = frame.orders[1].rank[columns] if frame.orders else columns
    return sp.csr_array((data, columns, part.indptr), shape=part.shape)


def _shares(errors: HostArray, sizes: HostArray) -> HostArray:
    """Their ratios, up to 1. A NaN counts as that."""
    return np.fmin(errors / (sizes + np.finfo(float).tiny), 1)


class _Misfit(NamedTuple):
    share: float  # By how much some rows of the factors' product miss A's entries, in the mean.
    is_tolerable: bool
    is_exact: bool  # Whether it misses none that the factors store, but for the diagonal.


def _sums(matrix: sp.csr_array, where: sp.csr_array) -> HostArray:
    return matrix.multiply(where).sum(axis=1)


class _Product:
    """Some rows of L U. The factors are complete if it has no entry where they store none."""

    def __init__(self, factors: Factors[Triangle], rows: HostArray, exact: float) -> None:
        L, U = _in_scipy(factors)
        self._product, self._diagonal = L[rows] @ U, sp.eye_array(L.shape[0], format="csr")[rows]
        self._stored = ((L[rows] != 0) + (sp.csr_array(U)[rows] != 0)) > self._diagonal
        self._rounding = exact * (abs(L[rows]) @ abs(U).sum(axis=1))
        sizes = abs(self._product)
        outside = sizes.sum(axis=1) - _sums(sizes, self._stored + self._diagonal)
        self._is_complete = (outside > self._rounding).mean() <= _CANCELS

    def misfit(self, wanted: sp.csr_array) -> _Misfit:
        missed, sizes = abs(self._product - wanted), abs(wanted).sum(axis=1)
        share = float(_shares(_sums(missed, wanted != 0), sizes).mean())
        stored, diagonal = (
            _sums(missed, at) - self._rounding for at in (self._stored, self._diagonal)
        )
        is_tolerable = share <= _INCOMPLETE
        if self._is_complete:
            is_tolerable &= bool((stored <= _COMPLETE * _sums(abs(wanted), self._stored)).all())
            is_tolerable &= bool((diagonal <= _SHIFT * sizes).all())
        return _Misfit(share, is_tolerable, bool((stored <= 0).all()))


def _other_sides(
    sides: tuple[Side, Side] | None, change: Callable[[Side], Side], advice: str, names: str
) -> Iterator[tuple[tuple[Side, Side] | None, str]]:
    """The sides as they are, and with both or either changed; each with its advice."""
    yield sides, ""
    if sides:
        (first, second), (one, other) = sides, names.split()
        yield (change(first), change(second)), advice.format(f"{one} and {other}")
        yield (change(first), second), advice.format(f"{one} alone")
        yield (first, change(second)), advice.format(f"{other} alone")


def _other_frames(frame: Frame) -> Iterator[tuple[Frame, list[str]]]:
    orders = "the inverse permutation, by numpy.argsort, for the {} in perm", "rows columns"
    scales = "the reciprocal of {} in equilibration", "r c"
    for (order, first), (scale, second) in product(
        _other_sides(frame.orders, attrgetter("inverse"), *orders),
        _other_sides(frame.scales, np.reciprocal, *scales),
    ):
        yield Frame(order, scale), [first, second]


def _other_arguments(given: Arguments) -> Iterator[tuple[Arguments, str]]:
    """Some of them are not valid."""
    L = canonical(given.L, "L")
    yield given, ""
    yield given._replace(unit=not given.unit), f"unit_diagonal={not given.unit}"
    if given.U is not None and given.D is None:
        yield given._replace(U=None, D=given.U), "the diagonal as D=, and no U"
    if given.U is None and given.D is None:
        packed = given._replace(D=L.diagonal(), unit=True)
        yield packed, "D=L.diagonal() and unit_diagonal=True"
    if L.dtype.kind == "c":
        yield given._replace(U=L.T), "the plain transpose, U=L.T"
        yield given._replace(U=None), "no U"


def _rows_to_compare(
    A: sp.csr_array, factors: Factors[Triangle], frame: Frame, exact: float
) -> HostArray | None:
    """Rows from all over, and those that one product shows to be worst; None if all are exact."""
    (L, U), n = _in_scipy(factors), A.shape[0]
    whole, z = _framed(A, frame, np.arange(n)), with_random_signs(np.ones(n))
    errors = _shares(abs(L @ (U @ z) - whole @ z), abs(whole) @ abs(z))
    if (errors <= exact).all():
        return None
    spread = np.random.default_rng(0).choice(n, min(n, _SPREAD_ROWS), replace=False)
    return np.union1d(spread, np.argsort(errors)[-_WORST_ROWS:])


@np.errstate(all="ignore")
def check_against(
    A: ArrayLike,
    factors: Factors[Triangle],
    frame: Frame,
    given: Arguments,
    read: Callable[[Arguments], Factors[Triangle]],
) -> None:
    """Raise unless the factors are A's. ``read`` makes factors on the host from other arguments."""
    matrix, n = as_matrix(A), factors.lower.n
    if matrix.shape != (n, n):
        raise ValueError(f"A has shape {matrix.shape} and L has {n} rows; pass the factors' own A")
    matrix = canonical(matrix)
    exact = max(_roundoff(matrix.data), _roundoff(factors.lower.data)) ** 0.5
    if (rows := _rows_to_compare(matrix, factors, frame, exact)) is None:
        return
    sides: list[tuple[Any, str]] = [(matrix, ""), (matrix.T.tocsr(), "A.T as A, and M.T for M")]
    wanted = [
        (_framed(side, other, rows), [*changes, change])
        for (side, change), (other, changes) in product(sides, _other_frames(frame))
    ]
    found: list[tuple[_Misfit, list[str]]] = []
    for arguments, change in _other_arguments(given):
        with suppress(ValueError, OverflowError):
            made = _Product(read(arguments) if change else factors, rows, exact)
            found += [(made.misfit(own), [*filter(None, [change, *more])]) for own, more in wanted]
    own, noise = found[0][0], exact / len(rows)
    most = (own.share - noise) / _BETTER if own.is_tolerable else _INCOMPLETE
    most = min(most, exact) if own.is_tolerable and own.is_exact else most
    rivals = [
        (fit.share, changes) for fit, changes in found if fit.is_tolerable and fit.share < most
    ]
    fault = "the factors are not those of A: their product misses its entries"
    if rivals:
        least = min(share for share, _ in rivals)
        nearly = [changes for share, changes in rivals if share <= 1.1 * least + noise]
        fewest = min(nearly, key=len)
        raise LinAlgError(f"{fault}. They fit with {'; and '.join(fewest)}")
    if not own.is_tolerable:
        raise LinAlgError(
            f"{fault}. Pass the perm, equilibration and D for which "
            "(diag(r) A diag(c))[rows][:, columns] = L D U, with both triangles in A; or leave out "
            "A= for factors that are meant to be so far from it"
        )
