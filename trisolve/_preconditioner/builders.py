"""The preconditioners that are built from a matrix."""

from numpy.typing import DTypeLike

from .._backends.base import Backend
from .._backends.choose import backend_for, set_up
from .._data.options import Options
from .._data.validation import as_matrix
from .._types import ArrayLike
from .factor_map import nonzero_among
from .factorise import factorise, source_of, warn_if_unread
from .frame import Frame
from .methods import METHODS
from .operator import Contents, Preconditioner
from .recipe import Recipe
from .structure import as_ordering, structure_of
from .update import Refactoriser


def _from_matrix(
    A: ArrayLike, recipe: Recipe, ordering: str | ArrayLike | None, options: Options
) -> Preconditioner:
    A = as_matrix(A)
    backend, order = backend_for(options, A), as_ordering(ordering, A.shape[0])

    def build(backend: Backend) -> Preconditioner:
        source = source_of(A, recipe, backend)
        structure = structure_of(source, recipe, order, METHODS[recipe.method].hermitian)
        frame = Frame.of_ordering(structure.order)
        shared = Refactoriser.of(recipe, structure, frame.folded_order(backend), backend)
        del structure  # Planning needs the memory.
        factor_map = shared.factor_map(source)
        factors = factorise(source, factor_map, recipe, options.scale)
        warn_if_unread(source, recipe, nonzero_among(source, factor_map.probe))
        del source, factor_map
        return Preconditioner(Contents(factors, recipe, frame), options, backend, shared)

    return set_up(backend, build)


def ic(
    A: ArrayLike,
    fill: int = 0,
    *,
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
    ordering : {"rcm", "multicolor"} or array_like, optional
        Factorise ``A[perm][:, perm]``, for reverse Cuthill-McKee, a greedy colouring, or the
        permutation given. M still acts in A's own order.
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
        If A is not Hermitian, or a breakdown remains.
    ValueError
        If the factors would have more than 100 times A's entries, and more than 10^7.

    Examples
    --------
    >>> A = np.array([[4, 2, 2], [2, 5, 0], [2, 0, 5]])
    >>> trisolve.ic(A).L.nnz, trisolve.ic(A, 1).L.nnz, trisolve.ic(A, 1, ordering="rcm").L.nnz
    (5, 6, 5)
    """
    options = Options.checked(precision, storage, scale, device, threads)
    recipe = Recipe.checked("ic", shift, lower, fill, modified, factor_precision)
    return _from_matrix(A, recipe, ordering, options)


def ilu(
    A: ArrayLike,
    fill: int = 0,
    *,
    ordering: str | ArrayLike | None = None,
    modified: float = 0,
    factor_precision: DTypeLike | None = None,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Preconditioner:
    """Incomplete LU without pivoting: ``L U = A`` on A's pattern and its fill, with a unit L.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
    fill, ordering, modified, factor_precision
        See `ic`.
    precision, storage, scale, device, threads
        See `TriangularSolver`.

    Returns
    -------
    M : Preconditioner
        The inverse of ``L U``.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a pivot is zero, or a factor overflows.
    ValueError
        If the factors would have more than 100 times A's entries, and more than 10^7.

    Examples
    --------
    >>> trisolve.ilu([[2, 1, 1], [4, 6, 0], [2, 0, 3]], 1) @ np.array([4.0, 10.0, 5.0])
    array([1., 1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    recipe = Recipe.checked("ilu", None, None, fill, modified, factor_precision)
    return _from_matrix(A, recipe, ordering, options)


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
    return _from_matrix(A, Recipe.checked("ic", shift, lower), None, options)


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
    return _from_matrix(A, Recipe("ilu"), None, options)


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
        If a diagonal is zero or missing.

    Examples
    --------
    >>> trisolve.ssor([[4, 2], [2, 4]]) @ np.array([6.0, 7.0])
    array([1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    return _from_matrix(A, Recipe.checked("ssor", omega), ordering, options)
