"""The operator that solvers and preconditioners share: an inverse, applied by solves."""

from operator import attrgetter
from typing import Any

import numpy as np

from .._backends.base import Backend
from .._backends.choose import backend_at
from .._data.arrays import device_of, like, may_overlap
from .._data.vectors import as_columns, as_mode, as_out
from .._types import DType
from .algebra import Operator
from .keys import new_key


class Inverse(Operator):
    """The inverse of a matrix, applied by triangular solves."""

    def __init__(self, dtype: DType, n: int, backend: Backend) -> None:
        super().__init__(dtype, (n, n))
        self._n, self._backend = n, backend  # Kernels must not rely on `shape`: anyone can set it.
        self._key, self._is_complex = new_key(self), dtype.kind == "c"

    def _apply(self, b: Any, transpose: bool, conjugate: bool, out: Any = None) -> Any:
        """Solve for an array of the back end that is not empty. ``out`` is b or lies apart."""
        raise NotImplementedError

    def _result_dtype(self, b: DType) -> DType:
        raise NotImplementedError

    def solve(self, b: Any, trans: str = "N", *, out: Any = None) -> Any:
        """Solve ``A x = b``, or the same with the transpose or the adjoint of A.

        Parameters
        ----------
        b : array_like, shape (n,) or (n, k)
            A CuPy array is solved on the current stream, and the call does not wait for it.
        trans : {"N", "T", "H"}
            The first "T" or "H" analyses the transpose, on the host.
        out : ndarray, optional
            A writable array of x's kind, shape and dtype, in any layout. It may be b. If the call
            raises, it is untouched.

        Returns
        -------
        x : ndarray
            `out`, or a new NumPy or CuPy array of b's kind and shape.
        """
        mode, b = as_mode(trans), as_columns(b, self._n)
        target = None if out is None else as_out(out, b, self._result_dtype(b.dtype))
        with self._backend.active():
            if not b.size:
                return (
                    like(b, np.empty(b.shape, self._result_dtype(b.dtype))) if out is None else out
                )
            rhs = self._backend.to_device(b)
            if target is None:
                return like(b, self._apply(rhs, *mode))
            if rhs is b and (target is b or not may_overlap(target, b)):
                self._apply(rhs, *mode, target)
            else:
                copy_into(target, self._apply(rhs, *mode))
        return out

    def _times(self, x: Any, trans: str = "N") -> Any:
        return self.solve(x, trans)

    def _flipped(self, transpose: bool, conjugate: bool) -> "Inverse":
        return Flipped(self, transpose, conjugate) if transpose or conjugate else self

    def _transpose(self) -> "Inverse":
        return self._flipped(True, False)

    def _adjoint(self) -> "Inverse":
        return self._flipped(True, True)


def copy_into(out: Any, x: Any) -> None:
    """Either may be on the host or on a GPU. x is rounded to out's dtype."""
    backend = backend_at(device_of(out))
    with backend.active():
        backend.convert(backend.to_device(x), out.dtype, out=out)


def with_same_options(error: Exception) -> None:
    """For ``with_values``, which takes none of the options that an error may suggest."""
    error.args = (f"{error}. with_values keeps every option; to change one, build anew",)


# They differ between SciPy's versions.
_FIELDS = tuple(vars(Inverse(np.dtype(float), 0, backend_at(None))))


class Flipped(Inverse):
    """The transpose, conjugate or adjoint of an operator, sharing its plans."""

    def __init__(self, base: Inverse, transpose: bool, conjugate: bool) -> None:
        self._base, self._flags = base, (transpose, conjugate)

    def __getattr__(self, name: str) -> Any:
        # torch.compile cannot trace SciPy's constructor, and would compile for each copied size.
        if name not in _FIELDS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._base, name)

    def _apply(self, b: Any, transpose: bool, conjugate: bool, out: Any = None) -> Any:
        return self._base._apply(b, transpose ^ self._flags[0], conjugate ^ self._flags[1], out)

    def _result_dtype(self, b: DType) -> DType:
        return self._base._result_dtype(b)

    def _flipped(self, transpose: bool, conjugate: bool) -> Inverse:
        return self._base._flipped(transpose ^ self._flags[0], conjugate ^ self._flags[1])

    def __reduce__(self) -> tuple[Any, ...]:
        # In public names only, so that the pickle outlives this class.
        path = {(True, False): "T", (True, True): "H", (False, True): "T.H"}[self._flags]
        return attrgetter(path), (self._base,)
