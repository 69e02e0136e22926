"""The preconditioners that are built from a matrix."""

from dataclasses import replace
from functools import partial

from numpy.typing import DTypeLike

from .._backends.choose import backend_for, set_up
from .._data.options import Options
from .._data.validation import as_matrix
from .._factor.faults import FactorError
from .._factor.orderings import as_ordering
from .._factor.recipe import Recipe
from .._factor.validation import source_of
from .._ladder.subject import Subject
from .._ladder.trial import BOUNDS, Trial
from .._preconditioner.advice import explained, refuse_plain_faults
from .._preconditioner.build import from_matrix
from .._preconditioner.operator import Preconditioner
from .._refine.tolerance import Equations
from .._types import ArrayLike


def _built(
    A: ArrayLike, recipe: Recipe, ordering: str | ArrayLike | None, options: Options
) -> Preconditioner:
    A = as_matrix(A)
    backend, order = backend_for(options, A), as_ordering(ordering, A.shape[0])
    recipe = recipe._replace(ordering=order if isinstance(order, str) else None)
    try:
        return set_up(backend, partial(from_matrix, A, recipe, order, options), Preconditioner)
    except FactorError as error:
        raise explained(error, A, recipe, options) from None


def preconditioner(
    A: ArrayLike,
    *,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """An incomplete factorisation of A, with a method and settings that are chosen for it.

    The choice depends on A and the device, by the forecasts that the manual describes, and may
    improve from release to release. ``M.info["recipe"]`` is the call that builds the same M. Where
    only ``splu`` serves, M has its factors, and no recipe or ``with_values``.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
        With both triangles stored. Its diagonal may have zeros.
    precision, storage, scale, device, threads
        See `TriangularSolver`.

    Returns
    -------
    M : Preconditioner
        It is Hermitian positive definite wherever A is, and then suits ``cg``. For any other A, use
        a solver such as ``gmres``.

    Raises
    ------
    numpy.linalg.LinAlgError
        If A is structurally singular, or it finds no useful factors within its bounds.
    ValueError
        If A has a NaN or an Inf.

    Examples
    --------
    >>> M = trisolve.preconditioner([[0, 2], [4, 1]])
    >>> M @ np.array([2.0, 5.0])
    array([1., 1.])
    >>> print(M.info["recipe"])
    trisolve.ilu(A, drop=1e-10, matching=True, ordering='amd')
    """
    options, A = Options.checked(precision, storage, scale, device, threads), as_matrix(A)
    backend, plain = backend_for(options, A), replace(options, precision=None, storage=None)
    options.storage_for(A.dtype)  # It refuses a format at once.
    if not A.shape[0]:
        return _built(A, Recipe("ic", "auto"), None, options)
    try:
        with backend.active():
            equations = Equations(backend, source_of(A, Recipe("ilu"), backend).fetched_by(backend))
            if not equations.is_finite or equations.is_empty is not None:
                refuse_plain_faults(A, Recipe("ilu"))
            subject = Subject(equations, plain, BOUNDS, is_private=False)
            return Trial(subject).choose(options)
    except FactorError as error:
        raise explained(error, A, None, options) from None


def ic(
    A: ArrayLike,
    fill: int = 0,
    *,
    drop: float | None = None,
    ordering: str | ArrayLike | None = None,
    shift: float | str = "auto",
    modified: float = 0,
    lower: bool | None = None,
    factor_precision: DTypeLike | None = None,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """Incomplete Cholesky: ``L L^H = A + shift diag(A)`` on A's pattern and its fill.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
        Hermitian positive definite.
    fill : int
        The level of fill. A's entries have level 0, and an entry that elimination makes from two
        others has the sum of their levels plus 1. Those of higher levels are dropped.
    drop : float, optional
        Keep entries by their size instead, A's own among them: those of L that reach this when A is
        scaled to a unit diagonal. 0 keeps everything. It excludes a nonzero `fill`.
    ordering : {"rcm", "amd", "multicolor", "blocks"} or array_like, optional
        Factorise ``A[perm][:, perm]``, for reverse Cuthill-McKee, approximate minimum degree, a
        greedy colouring of the rows or of a grid's blocks, or the permutation given. M still acts
        in A's own order.
    shift : "auto" or float
        "auto" is zero unless the factorisation breaks down, and then doubles from 0.001 until it
        does not. The result's ``shift`` is the one used.
    modified : float
        From 0 to 1: the share of the dropped fill that goes onto the diagonal. At 1, ``L L^H`` has
        the row sums of the shifted A; their real parts, if it is complex.
    lower : bool, optional
        Read only the lower triangle of A (True) or only the upper one (False), here and in
        ``with_values``. By default both must be stored, and are compared.
    factor_precision : dtype or str, optional
        Round every operation of the factorisation to this format, after scaling A into its range
        unless ``scale=False``. It is for experiments, and saves neither time nor memory.
    precision, storage, scale, device, threads
        See `TriangularSolver`.

    Returns
    -------
    M : Preconditioner
        The inverse of ``L L^H``.

    Raises
    ------
    numpy.linalg.LinAlgError
        If A is not Hermitian, a breakdown remains, or A lies in the triangle that `lower` ignores.
    ValueError
        If the factors would have more than 100 times A's entries, and more than 10^7.

    Examples
    --------
    >>> A = np.array([[4, 2, 2], [2, 5, 0], [2, 0, 5]])
    >>> trisolve.ic(A).L.nnz, trisolve.ic(A, 1).L.nnz, trisolve.ic(A, 1, ordering="rcm").L.nnz
    (5, 6, 5)
    """
    options = Options.checked(precision, storage, scale, device, threads)
    recipe = Recipe.checked("ic", shift, lower, fill, modified, factor_precision, drop)
    return _built(A, recipe, ordering, options)


def ilu(
    A: ArrayLike,
    fill: int = 0,
    *,
    drop: float | None = None,
    matching: bool = False,
    ordering: str | ArrayLike | None = None,
    modified: float = 0,
    factor_precision: DTypeLike | None = None,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """Incomplete LU: ``L U = A`` on the factors' pattern. Only `matching` moves rows.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
    fill, ordering, modified, factor_precision
        See `ic`.
    drop : float, optional
        Keep entries by their size once A is equilibrated, much as in `ic`. A pivot below 1e-8, and
        below `drop`, is then replaced by `drop`, and counted in ``info["replaced_pivots"]``.
    matching : bool
        First permute the rows for the largest product on the diagonal, and scale A so that the
        diagonal is near 1 and no entry is much larger. `ordering` is applied after that.
    precision, storage, scale, device, threads
        See `TriangularSolver`.

    Returns
    -------
    M : Preconditioner
        The inverse of ``L U``. L has a unit diagonal, unless `drop` or `matching` scaled A.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a pivot is zero, a factor overflows, A is structurally singular, or the factors are too
        unstable to use. ``info["instability"]`` has the estimate for those that are not.
    ValueError
        If the factors would have more than 100 times A's entries, and more than 10^7.

    Examples
    --------
    >>> trisolve.ilu([[2, 1, 1], [4, 6, 0], [2, 0, 3]], 1) @ np.array([4.0, 10.0, 5.0])
    array([1., 1., 1.])
    >>> trisolve.ilu([[0, 2], [4, 1]], drop=1e-3, matching=True) @ np.array([2.0, 5.0])
    array([1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    recipe = Recipe.checked("ilu", None, None, fill, modified, factor_precision, drop, matching)
    return _built(A, recipe, ordering, options)


def ic0(
    A: ArrayLike,
    shift: float | str = "auto",
    *,
    lower: bool | None = None,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """Incomplete Cholesky without fill, in A's own order: `ic` with ``fill=0``.

    Parameters
    ----------
    A, shift, lower, precision, storage, scale, device, threads
        See `ic`.

    Returns
    -------
    M : Preconditioner

    Examples
    --------
    >>> trisolve.ic0([[4, 2], [2, 5]]) @ np.array([6.0, 7.0])
    array([1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    return _built(A, Recipe.checked("ic", shift, lower), None, options)


def ilu0(
    A: ArrayLike,
    *,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """Incomplete LU without fill, in A's own order: `ilu` with ``fill=0``.

    Parameters
    ----------
    A, precision, storage, scale, device, threads
        See `ilu`.

    Returns
    -------
    M : Preconditioner

    Examples
    --------
    >>> trisolve.ilu0([[2, 1], [4, 6]]).U.toarray()
    array([[2., 1.],
           [0., 4.]])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    return _built(A, Recipe("ilu"), None, options)


def ssor(
    A: ArrayLike,
    omega: float = 1.0,
    *,
    ordering: str | ArrayLike | None = None,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """Symmetric successive over-relaxation; with ``omega=1``, symmetric Gauss-Seidel.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
        With diagonal D and strict triangles E and F.
    omega : float
        Between 0 and 2.
    ordering
        See `ic`. With "multicolor", this is red-black relaxation on a 5-point grid.
    precision, storage, scale, device, threads
        See `TriangularSolver`.

    Returns
    -------
    M : Preconditioner
        The inverse of ``(D + omega E) D^-1 (D + omega F) / (omega (2 - omega))``.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a diagonal is zero or missing, or so weak that the solves are too unstable to use.

    Examples
    --------
    >>> trisolve.ssor([[4, 2], [2, 4]]) @ np.array([6.0, 7.0])
    array([1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    return _built(A, Recipe.checked("ssor", omega), ordering, options)
