"""The operator that solvers and preconditioners share: an inverse, applied in stages."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from .._backends.base import PlanSolve
from .._backends.choose import backend_at
from .._backends.machine import Application
from .._data.arrays import Layout, device_of, like, may_overlap
from .._data.options import as_device
from .._data.vectors import as_columns, as_mode, as_out, as_sparse_columns
from .._types import Array, ArrayLike, DType, Mode, Out, Solve
from ..kernels.cpu.calls import table_of
from .algebra import Operator
from .keys import register
from .stages import Stage, bind, flipped, solve_sparse
from .values import Values

MOST_BOUND = 32  # The kinds of call for which an operator or a pattern keeps a bound solve.


def remember(
    solves: dict[Hashable, Any], key: Hashable, solve: Solve | PlanSolve | Application
) -> None:
    """Keep a solve that was just bound. A full cache starts afresh."""
    if len(solves) >= MOST_BOUND:
        solves.clear()
    solves[key] = solve


@lru_cache
def scipy_fields(dtype: DType, n: int) -> dict[str, Any]:
    """What SciPy's constructor sets, which differs between its versions. It is slow to run."""
    return Operator(dtype, (n, n)).__dict__


class Inverse(Operator):
    """The inverse of a matrix, applied by triangular solves.

    ``values`` are those of its first triangle, whose dtype, options and back end all share.
    """

    def __init__(self, dtype: DType, stages: Sequence[Stage], values: Values) -> None:
        self._n = values.analysis.sparsity.n  # Kernels must not rely on `shape`: anyone can set it.
        self.__dict__.update(scipy_fields(dtype, self._n))
        self._stages, self._values, self._backend = stages, values, values.analysis.backend
        self._solves: dict[Hashable, Any] = {}
        self._is_complex = dtype.kind == "c"
        register(self, self._n)

    def _result_dtype(self, b: DType) -> DType:
        return self._values.options.route(self._values.dtype, b).result

    def _apply(self, b: Array, mode: Mode, out: Out) -> Array:
        """Solve for an array of the back end that is not empty. ``out`` is b or lies apart."""
        key = mode, b.dtype, b.shape, b.strides, None if out is None else out.strides
        if (solve := self._solves.get(key)) is None:
            x = Layout.row_major(self._result_dtype(b.dtype), b.shape)
            x = x if out is None else Layout.of(out)
            solve = bind(flipped(self._stages, *mode), Layout.of(b), x)
            remember(self._solves, key, solve)
        return solve(b, out)

    def _application(self, mode: Mode, dtype: DType) -> Application:
        """What a Krylov loop on its device applies, to vectors of a dtype that results keep."""
        key = "application", mode, dtype
        if (found := self._solves.get(key)) is None:
            stages, vector = flipped(self._stages, *mode), Layout.row_major(dtype, (self._n,))
            found = Application(bind(stages, vector, vector))
            if self._backend.name == "cpu":
                b, x = np.empty((2, self._n), dtype)  # They only stand for the loop's vectors.
                calls = [call for stage in stages if (call := stage.kernel_call(b, x))]
                found = found._replace(calls=table_of(calls) if len(calls) == len(stages) else None)
            remember(self._solves, key, found)
        return found

    def _solve(self, b: ArrayLike, mode: Mode, out: Out) -> Array:
        """Check b and ``out``, bring b to the back end, and return x as an array of its kind."""
        b = as_columns(b, self._n)
        target = None if out is None else as_out(out, b, self._result_dtype(b.dtype))
        with self._backend.active((self, b, target)):
            if not b.size:
                empty = np.empty(b.shape, self._result_dtype(b.dtype))
                return like(b, empty) if out is None else out
            rhs = self._backend.to_device(b)
            if target is None:
                return like(b, self._apply(rhs, mode, None))
            if rhs is b and (target is b or not may_overlap(target, b)):
                self._apply(rhs, mode, target)
            else:
                copy_into(target, self._apply(rhs, mode, None))
        return out

    def solve(self, b: ArrayLike, trans: str = "N", *, out: Out = None) -> Array:
        """Solve ``A x = b``, or the same with the transpose or the adjoint of A.

        Parameters
        ----------
        b : array_like, shape (n,) or (n, k)
            A CuPy array is solved on the current stream, and the call does not wait for it.
        trans : {"N", "T", "H"}
            The first "T" or "H" analyses the transpose.
        out : ndarray, optional
            A writable array of x's kind, shape and dtype, in any layout. It may be b. An error
            leaves it untouched; an interrupt may leave part of x there.

        Returns
        -------
        x : ndarray
            `out`, or a new NumPy or CuPy array of b's kind and shape.
        """
        return self._solve(b, as_mode(trans), out)

    def _solve_sparse(self, B: ArrayLike, mode: Mode) -> sp.csc_array:
        b, dtype = as_sparse_columns(B, self._n)
        return solve_sparse(flipped(self._stages, *mode), b, dtype, self._result_dtype(dtype))

    def solve_sparse(self, B: ArrayLike, trans: str = "N") -> sp.csc_array:
        """Solve ``A X = B`` for a sparse B, visiting only the rows that B's entries reach.

        It runs on the host, whatever the operator's device, and rounds and scales as `solve` does.
        The first call in each direction passes over A, or its factors. After that, a column takes
        time in proportion to the entries that it meets, however many rows A has.

        Parameters
        ----------
        B : sparse or dense array, shape (n, k) or (n,)
            A vector counts as one column. CSC and COO are read without a pass over the rows.
        trans : {"N", "T", "H"}
            Whether to solve with A, its transpose or its adjoint.

        Returns
        -------
        X : scipy.sparse.csc_array, shape (n, k)
            It stores every row that is reached, even where the value is zero. Its dtype is that
            of `solve`, but float32 in place of 16 bits, which SciPy cannot compute with.

        Examples
        --------
        >>> T = trisolve.TriangularSolver(scipy.sparse.csr_array([[2.0, 0.0], [1.0, 4.0]]))
        >>> inverse = T.solve_sparse(scipy.sparse.eye_array(2))
        >>> inverse.nnz, inverse.toarray().tolist()
        (3, [[0.5, 0.0], [-0.125, 0.25]])
        """
        return self._solve_sparse(B, as_mode(trans))

    def _built_on(self, device: str) -> Any:
        """A copy that is analysed anew, as one that was stored with this option would be."""
        state: Any = self.__getstate__()
        state["options"]["device"], copy = device, type(self).__new__(type(self))
        copy.__setstate__(state)
        return copy

    def to(self, device: str | None) -> Self:
        """Return the same operator on another device, or this one if it is there already.

        The triangles pass through the host and are analysed again. Nothing is factorised again,
        every other option stays, and this operator is unchanged. One that was placed by "auto" is
        always built again for a named device, so that its pickle loads there.

        Parameters
        ----------
        device : {"cpu", "cuda", "cuda:N", "auto"} or None
            None stands for where it is.

        Examples
        --------
        >>> trisolve.ic0([[4, 2], [2, 5]]).to("auto") @ np.array([6.0, 7.0])
        array([1., 1.])
        """
        name, own = self._backend.name, self._values.device
        places = [own] if own == "auto" else [name, name.partition(":")[0]]
        return (
            self if as_device(device) is None or device in places else self._built_on(str(device))
        )

    def _times(self, x: Array, trans: str = "N") -> Array:
        return self.solve(x, trans)

    def _flipped(self, transpose: bool, conjugate: bool) -> "Inverse":
        return Flipped(self, transpose, conjugate) if transpose or conjugate else self

    def _transpose(self) -> "Inverse":
        return self._flipped(True, False)

    def _adjoint(self) -> "Inverse":
        return self._flipped(True, True)


def copy_into(out: Array, x: Array) -> None:
    """Round x to out's dtype, into out. Either may be on the host or on a GPU."""
    backend = backend_at(device_of(out))
    with backend.active((x, out)):
        backend.convert(backend.to_device(x), out.dtype, out=out)


def say_options_are_kept(error: Exception) -> None:
    """Add to an error that ``with_values`` takes none of the options that it may suggest."""
    error.args = (f"{error}. with_values keeps every option; to change one, build anew",)


def public_name(mode: Mode) -> Callable[[Any], Any]:
    """What leads from an operator to a flipped one, so that a pickle outlives that class."""
    return attrgetter({(True, False): "T", (True, True): "H", (False, True): "T.H"}[mode])


_FIELDS = *scipy_fields(np.dtype(float), 0), "_backend", "_values"


class Flipped(Inverse):
    """The transpose, conjugate or adjoint of an operator. It shares that one's bound solves."""

    def __init__(self, base: Inverse, transpose: bool, conjugate: bool) -> None:
        self._base, self._flags = base, (transpose, conjugate)

    def __getattr__(self, name: str) -> Any:
        # torch.compile cannot trace SciPy's constructor, and would compile for each copied size.
        if name not in _FIELDS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._base, name)

    def _of_base(self, mode: Mode) -> Mode:
        return mode[0] ^ self._flags[0], mode[1] ^ self._flags[1]

    def _solve(self, b: ArrayLike, mode: Mode, out: Out) -> Array:
        return self._base._solve(b, self._of_base(mode), out)

    def _application(self, mode: Mode, dtype: DType) -> Application:
        return self._base._application(self._of_base(mode), dtype)

    def _solve_sparse(self, B: ArrayLike, mode: Mode) -> sp.csc_array:
        return self._base._solve_sparse(B, self._of_base(mode))

    def to(self, device: str | None) -> Any:
        moved = self._base.to(device)
        return self if moved is self._base else moved._flipped(*self._flags)

    def _flipped(self, transpose: bool, conjugate: bool) -> Inverse:
        return self._base._flipped(*self._of_base((transpose, conjugate)))

    def __reduce__(self) -> tuple[Any, ...]:
        return public_name(self._flags), (self._base,)
