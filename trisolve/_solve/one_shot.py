"""``spsolve_triangular``: one solve, with no analysis."""

from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from .._backends.base import UNSCALED, Backend, Compressed, NeedsValidationError, Scaling
from .._backends.choose import backend_for, set_up
from .._backends.passes import in_passes
from .._data.arrays import like, moved
from .._data.formats import Route, component, numeric
from .._data.indexing import starts_in
from .._data.options import Options, as_flag
from .._data.validation import INDEX_ARRAYS, as_matrix, has_few_entries, is_sparse
from .._data.vectors import as_columns
from .._types import Array, ArrayLike, DType, Out, SparseMatrix
from .reading import read_triangle
from .rounding import round_triangle

_INDEX_DTYPES = np.dtype(np.int32), np.dtype(np.int64)


def _as_it_is(A: SparseMatrix, options: Options, route: Route) -> tuple[Array, Array, bool] | None:
    """The start of a ``Compressed``, if a direct kernel can take A's own values and indices."""
    if not (
        A.format in INDEX_ARRAYS
        and not has_few_entries(A)
        and A.dtype.char in "fdFD"
        and A.dtype.isnative
        and not isinstance(A.data, np.ma.MaskedArray)
        and options.storage_for(A.dtype) == component(A.dtype)
        and not route.rounds_x
        and not route.normalise
    ):
        return None
    is_listed, n = A.format == "coo", A.shape[0]
    first, second = (A.row, A.col) if is_listed else (A.indptr, A.indices)
    if not (
        second.ndim == 1
        and second.shape == A.data.shape
        and first.shape == (second.shape if is_listed else (n + 1,))
        and first.dtype in _INDEX_DTYPES
        and second.dtype in _INDEX_DTYPES
    ):
        return None
    if not is_listed:
        return first, second, A.format == "csr"
    for major, minor, by_rows in (first, second, True), (second, first, False):
        if type(major) is np.ndarray and (indptr := starts_in(major, n)) is not None:
            return indptr, minor, by_rows
    return None


def spsolve_triangular(
    A: ArrayLike,
    b: ArrayLike,
    lower: bool = True,
    overwrite_A: bool = False,
    overwrite_b: bool = False,
    unit_diagonal: bool = False,
    *,
    check_triangular: bool = True,
    precision: DTypeLike | None = None,
    storage: DTypeLike | None = None,
    scale: bool = True,
    device: str | None = None,
    threads: int | None = None,
) -> Array:
    """Solve ``A x = b`` for a triangular A, once.

    For several solves with one matrix, `TriangularSolver` is faster.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
        From SciPy, NumPy, CuPy, PyTorch, JAX or pydata's sparse.
        Sorted CSR is solved as it is, and on the CPU so are sorted CSC and COO.
    b : array_like, shape (n,) or (n, k)
    lower : bool
        Whether A is lower or upper triangular.
    overwrite_A, overwrite_b : bool
        Accepted for SciPy's sake and ignored: inputs are never changed.
    unit_diagonal : bool
        Take the diagonal to be ones, whatever is stored there.
    check_triangular : bool
        If False, ignore the other triangle instead of refusing nonzeros in it.
    precision, storage, scale, device, threads
        See `TriangularSolver`. Here only the columns of a wide b are shared among threads.

    Returns
    -------
    x : ndarray
        A new NumPy or CuPy array, of b's kind and shape.

    Raises
    ------
    numpy.linalg.LinAlgError
        If a diagonal is zero or missing, or the other triangle holds a nonzero.
    OverflowError
        If an entry overflows `storage`, or a diagonal rounds to zero in it.
    ValueError, TypeError
        If a shape, an index array, a dtype or an option is not valid.

    Examples
    --------
    >>> L = scipy.sparse.csr_array([[2.0, 0.0], [1.0, 4.0]])
    >>> trisolve.spsolve_triangular(L, [2.0, 5.0])
    array([1., 1.])
    """
    options = Options.checked(precision, storage, scale, device, threads)
    lower, unit = as_flag(lower, "lower"), as_flag(unit_diagonal, "unit_diagonal")
    check = as_flag(check_triangular, "check_triangular")
    A = as_matrix(A)
    b = as_columns(b, A.shape[0])
    route = options.route(numeric(A.dtype, "A"), b.dtype)

    def solve_on(backend: Backend) -> Array:
        rhs = backend.to_device(b)

        def solve(matrix: Compressed, data: Array, scaling: Scaling) -> Array:
            def substitute(data: Array, b: Array, dtype: DType, _: Out) -> Array:
                return backend.direct(matrix, data, b, dtype)

            x = in_passes(backend, substitute, scaling, route)(data, rhs, None)
            backend.synchronize()
            return like(b, x)

        if b.size and is_sparse(A) and (arrays := _as_it_is(A, options, route)):
            own = Compressed(*arrays, lower, unit, check, True)
            with suppress(NeedsValidationError):
                return solve(own, A.data, UNSCALED)

        triangle = read_triangle(A, backend, lower, unit, check, persistent=False)
        rounded = round_triangle(triangle, options)
        if not b.size:
            return like(b, np.empty(b.shape, route.result))
        scaling = moved(rounded.scaling, backend.to_device)
        return solve(Compressed.of(triangle.sparsity), rounded.data, scaling)

    return set_up(backend_for(options, A), solve_on)
