"""The types of the arrays and matrices that pass through the package."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt
import scipy.sparse as sp

if TYPE_CHECKING:
    from cupy import ndarray as DeviceArray
    from cupyx.scipy.sparse import spmatrix as DeviceMatrix
else:

    class DeviceArray:
        """Stands for ``cupy.ndarray``, since CuPy is imported only when a GPU is asked for."""

    class DeviceMatrix:
        """Stands for a sparse matrix of CuPy."""


DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = npt.NDArray[Any]
Array: TypeAlias = HostArray | DeviceArray

# Or a ``RawMatrix``, which has the same attributes.
SparseMatrix: TypeAlias = sp.sparray | sp.spmatrix | DeviceMatrix
Matrix: TypeAlias = SparseMatrix | Array  # What ``as_matrix`` returns.
ArrayLike: TypeAlias = npt.ArrayLike | Matrix  # What a user may pass, sparse or dense.

Mode: TypeAlias = tuple[bool, bool]  # Whether to transpose, and whether to conjugate.
Out: TypeAlias = Array | None  # Where a result goes; None for a new array.
Solve: TypeAlias = Callable[[Array, Out], Array]  # (b, out) -> x
