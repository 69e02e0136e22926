"""A preconditioner from factors that were computed elsewhere: any library's, or SuperLU's."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse.linalg import SuperLU

from .._backends.base import Backend
from .._backends.choose import backend_at, backend_for, ops_for, set_up
from .._data.arrays import is_device_sparse, like, on_device, to_device_of, to_host
from .._data.formats import FLOAT64, limits, promote
from .._data.indexing import inverted, taken
from .._data.maps import EntryMap
from .._data.options import Options, as_flag
from .._data.sparsity import rows_of
from .._data.triangle import Triangle
from .._data.validation import as_matrix, as_permutation
from .._factor.factors import Factors, pivots_of
from .._factor.frame import Frame
from .._solve.reading import read_triangle
from .._types import Array, ArrayLike, DType, HostArray
from .build import from_triangles
from .conventions import Arguments, check_against, refuse_likely_mistakes
from .operator import Preconditioner
from .parts import as_diagonal, as_orders, as_scales, shape_of
from .update import Update


def _in_dtype(triangle: Triangle, dtype: DType) -> Triangle:
    data = ops_for(triangle.data).packed(triangle.data, dtype)
    return replace(triangle, data=data, dtype=dtype)


def _read_factors(
    L: ArrayLike, U: ArrayLike | None, backend: Backend, units: tuple[bool, bool] = (False, False)
) -> Factors[Triangle]:
    """A user's factors, in one dtype. ``units`` says of each whether its diagonal is ones."""
    named = {"L": L} if U is None else {"L": L, "U": U}
    given = [
        read_triangle(as_matrix(factor, name), backend, name == "L", unit, check=True, name=name)
        for (name, factor), unit in zip(named.items(), units, strict=False)
    ]
    if given[0].n != given[-1].n:
        raise ValueError(
            f"L has {given[0].n} rows and U has {given[-1].n}; pass factors of one matrix"
        )
    dtype = promote(given[0].data.dtype, given[-1].data.dtype)
    factors = Factors(given[0], None if U is None else given[1])
    return factors.each(lambda triangle: _in_dtype(triangle, dtype))


def _adjoint(lower: Triangle) -> Triangle:
    ops, data = ops_for(lower.data), lower.data
    sparsity, sources = ops.transposed(lower.sparsity)
    data = ops.gather(data, EntryMap(sources), data.dtype)
    data = ops.convert(data, data.dtype, conjugate=data.dtype.kind == "c")
    return Triangle(sparsity, data, lower.dtype)


def _multiplied(factor: Triangle, diagonal: HostArray, groups: Array, dtype: DType) -> Triangle:
    """The factor with each entry e times diagonal[groups[e]], computed in double precision."""
    ops, wide = ops_for(factor.data), promote(factor.data.dtype, FLOAT64)
    with np.errstate(all="ignore"):
        data = ops.packed(factor.data, wide) * taken(like(groups, diagonal), groups)
    data = ops.convert(data, dtype)
    pivots = pivots_of(factor.sparsity, data)
    normal = float(limits(dtype).smallest_normal), np.inf
    suspect = ops.has_zero(pivots) or ops.exceeds(pivots, *normal) or ops.has_nonfinite(data)
    if suspect and np.isfinite(diagonal).all() and not ops.has_nonfinite(factor.data):
        raise OverflowError(
            f"D times the factors leaves the range of {dtype}; pass D in double precision, or "
            "divide both D and b by a number that brings D nearer to 1"
        )
    return Triangle(factor.sparsity, data, dtype)


def _with_diagonal(factors: Factors[Triangle], diagonal: HostArray) -> Factors[Triangle]:
    """Two factors for L D U, so that D costs no pass. A definite L D L^H keeps its symmetry."""
    lower, upper, *_ = factors
    dtype = promote(lower.dtype, diagonal.dtype)
    diagonal = diagonal.astype(promote(diagonal.dtype, FLOAT64))
    if upper is None and (diagonal.real > 0).all() and not diagonal.imag.any():
        return Factors(
            _multiplied(lower, np.sqrt(diagonal.real), lower.sparsity.indices, dtype), None
        )
    upper = upper or _adjoint(lower)
    return Factors(
        _in_dtype(lower, dtype), _multiplied(upper, diagonal, rows_of(upper.sparsity), dtype)
    )


def _factors(given: Arguments, backend: Backend, is_checked: bool = True) -> Factors[Triangle]:
    """The factors that the arguments stand for. ``is_checked`` says that A will judge them."""
    L, U, D, unit = given
    factors = _read_factors(L, U, backend, (unit, unit and D is not None))
    diagonal = None if D is None else as_diagonal(D, factors.lower.n)
    if not is_checked:
        refuse_likely_mistakes(factors, diagonal)
    return factors if diagonal is None else _with_diagonal(factors, diagonal)


def from_factors(
    L: ArrayLike,
    U: ArrayLike | None = None,
    *,
    D: ArrayLike | None = None,
    unit_diagonal: bool = False,
    perm: ArrayLike | None = None,
    equilibration: ArrayLike | None = None,
    A: ArrayLike | None = None,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """The inverse of a matrix, from triangular factors that were computed elsewhere.

    They are those of ``(diag(r) A diag(c))[rows][:, columns] = L D U``, and M acts in A's own
    order and units.

    Parameters
    ----------
    L, U : sparse or dense matrices, shape (n, n)
        Lower and upper triangular. By default U is ``L^H``.
    D : array_like, shape (n,), or a diagonal matrix, optional
        By default the identity.
    unit_diagonal : bool
        Take L's diagonal to be ones, whatever is stored there; and U's too, if `U` is not given
        or `D` is.
    perm : array_like, shape (n,), or a tuple of two, optional
        ``(rows, columns)``. One permutation serves both sides, and None leaves a side as it is.
    equilibration : array_like, shape (n,), or a tuple of two, optional
        ``(r, c)``, which are real; likewise. It does not change M's dtype, and it is the scaled
        factors that are rounded to `storage`.
    A : sparse or dense matrix, shape (n, n), optional
        The matrix that was factorised, with both triangles. The factors, which may be incomplete,
        are checked against it. Pass it whenever you have it: libraries differ in their conventions.
    precision, storage, scale, device, threads
        See `TriangularSolver`.

    Returns
    -------
    M : Preconditioner
        The inverse of A. It has no matrix for ``with_values`` to follow.

    Raises
    ------
    numpy.linalg.LinAlgError
        If the factors are not those of `A`. It names the convention that would fit.
    ValueError
        If there is no `A`, and `U` looks like a D, `L` seems to be packed with `D`, or a `D` that
        is not real comes without `U`.

    Examples
    --------
    >>> trisolve.from_factors([[2, 0], [1, 2]], A=[[4, 2], [2, 5]]) @ np.array([6.0, 7.0])
    array([1., 1.])
    >>> trisolve.from_factors([[0, 0], [0.5, 0]], D=[4, 4], unit_diagonal=True).solve([6, 7])
    array([1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    unit, L = as_flag(unit_diagonal, "unit_diagonal"), as_matrix(L, "L")
    if U is not None and len(shape := shape_of(U)) == 1:
        raise ValueError(
            f"U has shape {shape} and must be a matrix; pass a permutation as perm=, and the "
            "diagonal of L D L^H as D="
        )

    def build(backend: Backend) -> Update:
        factors = _factors(given := Arguments(L, U, D, unit), backend, A is not None)
        n = factors.lower.n
        frame = Frame.of(as_orders(perm, n), as_scales(equilibration, n))
        if A is not None:
            check_against(A, factors, frame, given, partial(_factors, backend=backend_at(None)))
        return from_triangles(factors, "from_factors", frame, options, backend)

    return set_up(backend_for(options, L), build, Preconditioner)


def _own_solution(lu: SuperLU, b: HostArray) -> HostArray | None:
    """What ``lu.solve`` gives; None if it cannot solve, and so means no more than its factors."""
    model = lu.L.data if is_device_sparse(lu.L) else lu.L
    for form in b, b[:, None]:
        with suppress(Exception):
            given = to_device_of(model, form) if on_device(model) else form.copy()
            return np.asarray(to_host(lu.solve(given))).reshape(b.shape)
    return None


def _check_solve(
    lu: SuperLU, factors: Factors[Triangle], perm_r: HostArray, perm_c: HostArray
) -> None:
    """Give ``lu.solve`` one right-hand side, and put its answer into the factors' equations.

    A residual, unlike a comparison of solutions, is small however ill-conditioned the factors are.
    """
    if isinstance(lu, SuperLU) or factors.upper is None:
        return
    L, U = factors.lower.to_scipy(copy=False), factors.upper.to_scipy(copy=False)
    probe = np.random.default_rng(0).uniform(1, 2, len(perm_r))
    with np.errstate(all="ignore"):
        b = (L @ (U @ probe)).astype(L.dtype)
        if (x := _own_solution(lu, b[perm_r])) is None:
            return
        x = x[np.argsort(perm_c)]
        in_single = np.array_equal(x, x.astype(np.complex64))  # Whatever dtype it came back in.
        eps = float(np.finfo(np.float32 if in_single else b.dtype).eps)
        terms = sum(np.diff(factor.indptr).max(initial=0) + 4 for factor in (L, U))
        # Half the digits for a solve that refines against A, and rounding for a large x.
        bound = abs(L) @ (abs(U) @ (np.sqrt(eps) * probe + 4 * terms * eps * abs(x)))
        if (abs(b - L @ (U @ x)) > bound).any():
            raise TypeError(
                f"lu is a {type(lu).__name__} whose solve does more than its L, U, perm_r and "
                "perm_c say, such as scaling the rows; pass scipy.sparse.linalg.splu(A), or give "
                "its parts to from_factors, with the scaling as equilibration="
            )


def from_superlu(
    lu: SuperLU,
    *,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """An operator that does what ``lu.solve`` does, permutations included.

    Parameters
    ----------
    lu : SuperLU
        The result of ``splu`` or ``spilu``, from SciPy or CuPy; or any object whose ``L``, ``U``,
        ``perm_r`` and ``perm_c`` mean the same.
    precision, storage, scale, device, threads
        See `TriangularSolver`.

    Returns
    -------
    M : Preconditioner
        As for `from_factors`.

    Raises
    ------
    TypeError
        If ``lu.solve`` does more than those four say, as UMFPACK's does by scaling the rows.

    Examples
    --------
    >>> lu = scipy.sparse.linalg.splu(scipy.sparse.csc_array([[0.0, 2.0], [4.0, 1.0]]))
    >>> trisolve.from_superlu(lu) @ np.array([2.0, 5.0])
    array([1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    if not all(getattr(lu, name, None) is not None for name in ("perm_r", "perm_c", "L", "U")):
        raise TypeError(f"lu is a {type(lu).__name__}; pass the result of splu or spilu")

    def build(backend: Backend) -> Update:
        factors = _read_factors(lu.L, lu.U, backend)
        n = factors.lower.n
        ranks = as_permutation(lu.perm_r, n, "perm_r"), as_permutation(lu.perm_c, n, "perm_c")
        _check_solve(lu, factors, *ranks)
        frame = Frame.of((inverted(ranks[0]), inverted(ranks[1])))
        return from_triangles(factors, "from_superlu", frame, options, backend)

    return set_up(backend_for(options, lu.L), build, Preconditioner)
