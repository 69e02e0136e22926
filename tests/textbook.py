"""Preconditioners as textbooks give them, in plain Python, NumPy and SciPy.

For a Hermitian matrix ILU(0) is the same operator as IC(0).
"""

from itertools import pairwise

import numpy as np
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


def levels(present):
    """The level of fill of each position of a dense pattern, by the sum rule; Inf for none."""
    level = np.where(present | np.eye(len(present), dtype=bool), 0, np.inf)
    for k in range(len(level)):
        rest = level[k + 1 :, k + 1 :]
        np.minimum(rest, level[k + 1 :, k, None] + level[k, k + 1 :] + 1, out=rest)
    return level


def dense_lu(A, kept, modified=0):
    """Elimination by columns that drops what is not kept. Each operation is in A's own dtype."""
    A, n = A.copy(), len(A)
    for k in range(n):
        A[k + 1 :, k] /= A[k, k]
        _update(A[k + 1 :, k + 1 :], A[k + 1 :, k], A[k, k + 1 :], kept[k + 1 :, k + 1 :], modified)
    return np.tril(A, -1) + np.eye(n, dtype=A.dtype), np.triu(A)


def dense_cholesky(A, kept, modified=0):
    """The same for a Hermitian A; None if a pivot is not positive."""
    A = A.copy()
    for k in range(len(A)):
        if not A[k, k].real > 0:
            return None
        A[k, k] = np.sqrt(A[k, k].real)
        column = A[k + 1 :, k]
        column /= A[k, k]
        adjoint = column.conj() if np.iscomplexobj(A) else column
        _update(A[k + 1 :, k + 1 :], column, adjoint, kept[k + 1 :, k + 1 :], modified)
    return np.tril(A)


def _update(rest, column, row, kept, modified):
    products = np.outer(column, row)
    rest[kept] -= products[kept]
    if modified:
        rest -= np.diag(modified * (products * ~kept).sum(axis=1))


def dropped_cholesky(A, drop):
    """Elimination by columns that drops the entries of L below ``drop``, for a unit diagonal."""
    units = np.sqrt(A.diagonal().real)
    A = A / np.outer(units, units)
    for k in range(len(A)):
        A[k:, k] /= np.sqrt(A[k, k].real)
        column = A[k + 1 :, k]
        column[abs(column) < drop] = 0
        A[k + 1 :, k + 1 :] -= np.outer(column, column.conj())
    return units[:, None] * np.tril(A)


def dropped_lu(A, drop):
    """The same for an equilibrated A, with the threshold that the manual gives."""
    A = A.copy()
    for k in range(len(A)):
        for line in A[k + 1 :, k], A[k, k + 1 :]:
            line[abs(line) < drop * np.sqrt(min(abs(A[k, k]), 1))] = 0
        A[k + 1 :, k] /= A[k, k]
        A[k + 1 :, k + 1 :] -= np.outer(A[k + 1 :, k], A[k, k + 1 :])
    return np.tril(A, -1) + np.eye(len(A)), np.triu(A)
