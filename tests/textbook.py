"""SSOR and ILU(0) as textbooks give them, in plain Python and SciPy, to count iterations by.

For a Hermitian matrix ILU(0) is the same operator as IC(0).
"""

from itertools import pairwise

import scipy.sparse as sp
from scipy.sparse.linalg import LinearOperator, splu


def _inverse(L, U):
    first, second = (splu(factor.tocsc(), "NATURAL", diag_pivot_thresh=0) for factor in (L, U))
    return LinearOperator(L.shape, lambda b: second.solve(first.solve(b)), dtype=L.dtype)


def ssor(A):
    """With omega = 1."""
    return _inverse(sp.tril(A) @ sp.diags_array(1 / A.diagonal()), sp.triu(A))


def ilu0(A):
    """Gaussian elimination, row by row, that drops what falls outside the pattern."""
    A = sp.csr_array(A).sorted_indices()
    entries = [*zip(A.indices.tolist(), A.data.tolist(), strict=True)]
    rows = [dict(entries[begin:end]) for begin, end in pairwise(A.indptr)]
    for i, row in enumerate(rows):
        for k in [k for k in row if k < i]:
            row[k] /= rows[k][k]
            for j, value in rows[k].items():
                if j > k and j in row:
                    row[j] -= row[k] * value
    A.data[:] = [value for row in rows for value in row.values()]
    return _inverse(sp.tril(A, -1) + sp.eye_array(A.shape[0]), sp.triu(A))
