"""``TriangularSolver``: analyse once, solve many times."""

from dataclasses import replace
from functools import partial
from typing import Any

from numpy.linalg import LinAlgError
from numpy.typing import DTypeLike

from .._backends.base import Backend
from .._backends.choose import backend_for, set_up
from .._data.formats import FLOAT32, promote
from .._data.memory import device_bytes, host_bytes
from .._data.options import Options, as_flag
from .._data.triangle import Triangle
from .._data.validation import as_matrix
from .._types import ArrayLike
from .analysis import Analysis, for_setup
from .operator import Inverse, say_options_are_kept
from .pickling import VERSION, checked_state, dump_options, dump_triangle, load_triangle
from .reading import read_triangle
from .stages import Substitute
from .update import Updater
from .values import Values


class TriangularSolver(Inverse):
    """The inverse of a sparse triangular matrix, as a SciPy ``LinearOperator``.

    A solver is immutable, keeps its own copy of the matrix, and can be pickled and shared between
    threads and streams.

    Parameters
    ----------
    A : sparse or dense matrix, shape (n, n)
        From SciPy, NumPy, CuPy, PyTorch, JAX or pydata's sparse.
    lower : bool, optional
        Which triangle A is. By default the one with nonzeros, or else with stored zeros; a
        diagonal matrix is lower.
    unit_diagonal : bool
        Take the diagonal to be ones, whatever is stored there.
    check_triangular : bool
        If False, ignore the other triangle instead of refusing nonzeros in it. Needs `lower`.
    reorder : bool
        Find an order of the unknowns that makes A triangular. b and x keep their own order. It
        excludes `lower`.
    precision : dtype or str, optional
        The format that x is rounded to: float64, float32, float16 or bfloat16. By default the
        promotion of A, float32 and b, call by call.
    storage : dtype or str, optional
        The format that A's values are kept in. By default `precision` if given, else A's own.
    scale : bool
        Scale A and each column of b by powers of two where a format is narrower than the data.
    device : {"cpu", "cuda", "cuda:N", "auto"}, optional
        By default, where A lives. Only "auto" falls back to the CPU.
    threads : int, optional
        The most CPU threads to use. By default as many as prove to pay, within the affinity, a
        container's quota and ``OMP_NUM_THREADS``. The result does not depend on it.

    Raises
    ------
    numpy.linalg.LinAlgError, OverflowError, ValueError, TypeError
        As for `spsolve_triangular`; and a `LinAlgError` if `reorder` meets a cycle.

    Examples
    --------
    >>> T = trisolve.TriangularSolver(scipy.sparse.csr_array([[2.0, 0.0], [1.0, 4.0]]))
    >>> T.solve([2.0, 5.0])
    array([1., 1.])
    >>> T.T @ np.array([3.0, 4.0])
    array([1., 1.])
    """

    __module__ = "trisolve"  # The name that pickles hold.

    def __init__(
        self,
        A: ArrayLike,
        lower: bool | None = None,
        unit_diagonal: bool = False,
        *,
        check_triangular: bool = True,
        reorder: bool = False,
        precision: DTypeLike | None = None,
        storage: DTypeLike | None = None,
        scale: bool = True,
        device: str | None = None,
        threads: int | None = None,
    ) -> None:
        options = Options.checked(precision, storage, scale, device, threads)
        side = None if lower is None else as_flag(lower, "lower")
        unit = as_flag(unit_diagonal, "unit_diagonal")
        check = as_flag(check_triangular, "check_triangular")
        reorder, A = as_flag(reorder, "reorder"), as_matrix(A)

        def build(backend: Backend) -> None:
            self._analyse(
                read_triangle(A, backend, side, unit, check, "A", reorder),
                options,
                unit,
                check,
                backend,
            )

        set_up(backend_for(options, A), build)

    def _analyse(
        self, triangle: Triangle, options: Options, unit: bool, check: bool, backend: Backend
    ) -> None:
        """Call it inside ``backend.active()``."""
        analysis = Analysis(for_setup(triangle.sparsity, backend), backend)
        triangle = replace(triangle, sparsity=analysis.sparsity)  # Planning needs the memory.
        values = Values.from_triangle(analysis, None, triangle, options)
        self._set_up(values, Updater(analysis, unit, check))

    def _set_up(self, values: Values, updater: Updater) -> None:
        super().__init__(promote(values.dtype, FLOAT32), [Substitute(values)], values)
        self._updater = updater

    def with_values(self, A: ArrayLike) -> "TriangularSolver":
        """Return a solver for a matrix of the same pattern, sharing this one's analysis.

        Entries that A lacks count as stored zeros. This solver is unchanged. The call is
        fastest when A lists its entries as the last matrix did; the values of CuPy's CSR, CSC and
        COO then stay on the GPU.

        Raises
        ------
        ValueError
            If A has a nonzero outside the pattern.
        """
        try:
            with self._backend.active():
                values = self._updater.values(as_matrix(A), self._values.options)
        except (LinAlgError, OverflowError) as error:
            say_options_are_kept(error)
            raise
        solver = type(self).__new__(type(self))
        solver._set_up(values, self._updater)
        return solver

    @property
    def info(self) -> dict[str, Any]:
        """A diagnostic: device, formats, parallelism, bytes, underflows. Its keys may change."""
        return self._values.info | {
            "device_bytes": device_bytes(vars(self)),
            "host_bytes": host_bytes(vars(self)),
        }

    def __getstate__(self) -> dict[str, Any]:
        permutation = self._values.analysis.sparsity.permutation
        return {
            "version": VERSION,
            "triangle": dump_triangle(self._values.triangle),
            "order": permutation.order if permutation else None,
            "unit_diagonal": self._updater.unit,
            "check_triangular": self._updater.check,
            "options": dump_options(self._values),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = checked_state(state)
        options = Options.checked(**state["options"])
        triangle = load_triangle(state["triangle"], state["order"])
        flags = state["unit_diagonal"], state["check_triangular"]
        set_up(backend_for(options), partial(self._analyse, triangle, options, *flags))
