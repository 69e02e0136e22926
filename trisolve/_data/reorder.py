"""Finding the order of the unknowns in which a matrix is a triangle."""

import numpy as np
import scipy.sparse as sp
from numpy.linalg import LinAlgError

from .._types import HostArray
from ..kernels.cpu.jit import import_late
from ..kernels.cpu.ordering import sort_topologically
from .arrays import packed
from .sparsity import Permutation, rows_of

_NAMED_ROWS = 12  # Of a cycle.


def _search(matrix: sp.csr_array) -> tuple[HostArray, HostArray]:
    """A triangular order, and a cycle of rows that each need the next. A cycle voids the order."""
    n = matrix.shape[0]
    order, path = np.empty(n, np.int32), np.empty(n, np.int32)
    arrays = (packed(array, array.dtype) for array in (matrix.indptr, matrix.indices))
    begin, end = sort_topologically(*arrays, np.full(n, -1, np.int64), path, order)
    return order, path[begin:end]


def _without_zeros_on_cycles(matrix: sp.csr_array) -> sp.csr_array:
    graph = sp.csr_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape)
    _, part = import_late("scipy.sparse.csgraph").connected_components(graph, connection="strong")
    graph.data[(matrix.data == 0) & (part[rows_of(matrix)] == part[matrix.indices])] = 0
    graph = graph.copy()  # The index arrays may be the user's.
    graph.eliminate_zeros()
    return graph


def is_permuted_triangle(matrix: sp.csr_array) -> bool:
    return not _search(_without_zeros_on_cycles(matrix))[1].size


def triangular_order(matrix: sp.csr_array) -> HostArray | None:
    """An order that makes canonical CSR lower triangular; None if it is a triangle as it is.

    Stored zeros count as entries, unless they lie on a cycle.
    """
    rows = rows_of(matrix)
    if (matrix.indices <= rows).all() or (matrix.indices >= rows).all():
        return None
    order, cycle = _search(matrix)
    if cycle.size:
        order, cycle = _search(_without_zeros_on_cycles(matrix))
    if cycle.size:
        named = ", ".join(map(str, cycle[:_NAMED_ROWS]))
        if len(cycle) > _NAMED_ROWS:
            named += f" and {len(cycle) - _NAMED_ROWS} more"
        raise LinAlgError(
            f"no order makes A triangular: rows {named} form a cycle, in which each has an entry "
            "in the column of the next. Remove one entry of each cycle if it is a mistake or a "
            "stored zero; otherwise A needs a general solver, such as scipy.sparse.linalg.splu"
        )
    return order


def permuted(matrix: sp.csr_array, permutation: Permutation) -> sp.csr_array:
    """matrix[order][:, order], as canonical CSR."""
    arrays = matrix.data, permutation.rank[matrix.indices], matrix.indptr
    result = sp.csr_array(arrays, shape=matrix.shape)[permutation.order]
    result.sort_indices()
    return result
