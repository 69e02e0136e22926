"""A and M in the forms that a loop takes, from those that users bring."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from .._backends.base import Backend
from .._backends.choose import copy_of
from .._backends.machine import Application, WholeMatrix
from .._backends.program import Program
from .._data.arrays import array_module, on_device, to_host
from .._data.formats import FLOAT16, FLOAT64, component
from .._data.noise import scattered
from .._data.validation import as_dense, as_matrix, is_sparse, working_dtype
from .._data.vectors import as_array
from .._preconditioner import Preconditioner
from .._solve.algebra import Operator
from .._solve.operator import Inverse
from .._solve.reading import Source, read_matrix
from .._types import Array, DType, Mode
from .loop import Operands

_FLOAT16_SPAN = 2.0**40  # Its largest number over its smallest.
_ASYMMETRY = 1e-4  # Far more than a Hermitian M shows in single precision.


def whole_matrix(backend: Backend, source: Source, dtype: DType) -> WholeMatrix:
    """For a source that the back end has fetched."""
    return backend.whole_matrix(source.indptr, source.indices, backend.packed(source.data, dtype))


def check_operator(M: Any, shape: tuple[int, ...]) -> None:
    if lacking := [name for name in ("matvec", "shape") if not hasattr(M, name)]:
        raise TypeError(
            f"M is a {type(M).__name__}, which has no {lacking[0]}; pass a LinearOperator, such as "
            "a solver, a preconditioner or trisolve.from_superlu(lu)"
        )
    _check_shape(M, shape)


def _check_shape(M: Any, shape: tuple[int, ...]) -> None:
    if tuple(M.shape) != tuple(shape):
        raise ValueError(f"M has shape {M.shape} and A has {shape}; build M from A")


def as_result(backend: Backend, solved: Any, b: Array) -> Array:
    """What another library's M has returned for b, as a vector in the back end's memory."""
    solved = solved if on_device(solved) else np.asarray(as_dense(solved, "M @ b"))
    if solved.size != len(b):
        raise ValueError(
            f"M returned shape {solved.shape} for a vector of {len(b)}; return one number for each"
        )
    if solved.dtype.kind == "c" != b.dtype.kind:
        raise TypeError("M returned complex numbers, and A and b are real; pass b + 0j")
    solved = solved if on_device(solved) else np.asarray(solved, b.dtype)
    return backend.to_device(solved).reshape(-1)


def _product(A: WholeMatrix, backend: Backend) -> Application:
    program = Program()
    with program.section() as section:
        program.multiply(program.vectors(), program.vectors())
    machine = A.machine(program.finished(), None)

    def apply(b: Array, out: Array) -> None:
        backend.convert(b, b.dtype, out=machine.vector(1))
        machine.run(section)
        backend.convert(machine.vector(0), b.dtype, out=out)

    return Application(apply)


class Given:
    """An M of any kind, for loops on one back end. Use it inside ``backend.active()``.

    The ladder also passes a diagonal as a vector, and says what it knows of M.
    """

    def __init__(
        self,
        M: Any,
        shape: tuple[int, ...],
        backend: Backend,
        is_diagonal: bool = False,
        is_negated: bool = False,
        is_hermitian: bool | None = None,
        is_exact: bool = False,
    ) -> None:
        self.M, self._backend, self._n, self.is_negated = M, backend, shape[0], is_negated
        self._diagonal: Array | None = None
        self._matrix: Source | None = None
        self.known_hermitian, self.is_exact = is_hermitian, is_exact
        if is_diagonal:
            self._diagonal, self.dtype = M, M.dtype
        elif hasattr(M, "matvec") or not (is_sparse(M) or np.ndim(M)):
            check_operator(M, shape)
            self.dtype = np.dtype(getattr(M, "dtype", None))
        else:
            _check_shape(matrix := as_matrix(M, "M"), shape)
            self.dtype = matrix.dtype
            self._read(matrix)
        self._is_ours = isinstance(M, Inverse) and M._backend.name == backend.name
        precision = M._values.options.precision if isinstance(M, Inverse) else None
        self._bytes = (precision := FLOAT64 if precision is None else precision).itemsize
        self.is_noisy = self._bytes == 2  # Whether it is known to round x to 16 bits.
        self.span = _FLOAT16_SPAN if precision == FLOAT16 else math.inf

    def _read(self, matrix: Any) -> None:
        backend, n = self._backend, self._n
        is_dia = getattr(matrix, "format", None) == "dia" and matrix.data.shape == (1, n)
        if is_dia and to_host(matrix.offsets).tolist() == [0]:
            diagonal = backend.fetched(as_array(matrix.data[0], "M"))
            self._diagonal = copy_of(backend.packed(diagonal, working_dtype(self.dtype)))
            return
        source = read_matrix(matrix, backend).fetched_by(backend)
        places = array_module(source.data).arange(n + 1)
        has_one_a_row = len(source.indices) == n and (source.indptr == places).all()
        if has_one_a_row and (source.indices == places[:-1]).all():
            self._diagonal = copy_of(source.data)
        else:
            self._matrix = source.copied()

    def vector_dtype(self, dtype: DType) -> DType:
        """That of a loop's vectors, for an x of this dtype: M may compute in a wider one."""
        return self.M._result_dtype(dtype) if self._is_ours else dtype

    def operands(self, A: WholeMatrix, mode: Mode) -> Operands:
        backend, M, dtype = self._backend, self.M, A.dtype
        if self._is_ours:
            # The flexible form saves gmres an application, which counts where there is one step.
            is_linear = self._bytes >= component(dtype).itemsize and not self.is_exact
            return Operands(backend, A, M._application(mode, dtype), is_linear, self.is_negated)
        if self._diagonal is not None:
            return Operands(
                backend, A, backend.convert(self._diagonal, dtype, conjugate=mode[1]), True
            )
        if self._matrix:
            matrix = whole_matrix(backend, self._matrix.flipped(*mode), dtype)
            return Operands(backend, A, _product(matrix, backend), True)
        return Operands(backend, A, Application(partial(self._apply, self._method(mode), mode)))

    def _method(self, mode: Mode) -> Callable[[Array], Any]:
        return getattr(self.M, "rmatvec", self._refuse_transpose) if mode[0] else self.M.matvec

    def _refuse_transpose(self, *_: object) -> None:
        raise TypeError(
            f"M is a {type(self.M).__name__} with no rmatvec, which a transposed solve needs; give "
            "it one that applies its adjoint"
        )

    def _apply(self, method: Callable[[Array], Any], mode: Mode, b: Array, out: Array) -> None:
        """M gets an array of its own, which it may keep or overwrite. SciPy's gets NumPy's."""
        convert, conjugate = self._backend.convert, mode[0] != mode[1]
        own = convert(b, b.dtype, conjugate=conjugate, out=array_module(b).empty_like(b))
        is_scipys = isinstance(self.M, LinearOperator) and not isinstance(self.M, Operator)
        try:
            solved = method(to_host(own) if is_scipys else own)
        except NotImplementedError:
            if mode[0]:
                self._refuse_transpose()
            raise
        convert(as_result(self._backend, solved, b), b.dtype, conjugate=conjugate, out=out)

    def is_hermitian(self, A: WholeMatrix, sizes: Array) -> bool:
        """By its construction, or else by two applications, in the units of A's rows' sizes."""
        if self.known_hermitian is None:
            is_known = isinstance(self.M, Preconditioner) and self.M._is_hermitian
            is_known |= self._diagonal is not None and self.dtype.kind != "c"
            self.known_hermitian = is_known or self._seems_hermitian(A, sizes)
        return self.known_hermitian

    def _seems_hermitian(self, A: WholeMatrix, sizes: Array) -> bool:
        xp, M = array_module(sizes), self.operands(A, (False, False)).applied
        u, v = scattered(2 * self._n, xp).reshape(2, self._n) * xp.sqrt(sizes)
        ahead, back = u * M(v), v * M(u)
        typical = math.sqrt(float((abs(ahead) ** 2).sum()))
        return bool(abs((ahead - back.conj()).sum()) <= _ASYMMETRY * typical)
