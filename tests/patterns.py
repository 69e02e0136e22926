"""Triangles of the shapes that take different ways through the planners and kernels."""

import numpy as np
import scipy.sparse as sp
from oracle import representable
from scipy.sparse.linalg import splu

import trisolve


def _offsets(n, *offsets):
    rows = np.repeat(np.arange(n), len(offsets))
    return rows, rows - np.tile(offsets, n)


def _scattered(rng, lengths):
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return rows, (rng.random(len(rows)) * rows).astype(int)


def _grid(n, rng):
    side = int(np.sqrt(n)) + 1
    rows, columns = _offsets(n, 1, side)
    return rows, np.where((rows - columns == 1) & (rows % side == 0), -1, columns)


def _cube(n, rng):
    side = int(np.cbrt(n)) + 1
    rows, columns = _offsets(n, 1, side, side**2)
    return rows, np.where(rows // (rows - columns) % side == 0, -1, columns)


def _nodes(n, rng):
    """A grid with five unknowns to a node, all of which are coupled."""
    nodes = np.hstack([_grid(-(-n // 5), rng), _offsets(-(-n // 5), 0)])
    rows, columns = (5 * nodes[:, :, None] + np.indices((5, 5)).reshape(2, 1, -1)).reshape(2, -1)
    return rows[rows < n], columns[rows < n]


def _dense_tail(n, rng):
    size = min(n, 90)
    rows, columns = np.tril_indices(size)
    return np.hstack([(rows + n - size, columns + n - size), _scattered(rng, np.full(n, 2))])


PATTERNS = {
    "diagonal": lambda n, rng: _offsets(n, 0),
    "chain": lambda n, rng: _offsets(n, 1),
    "band": lambda n, rng: _offsets(n, *range(1, 20)),
    "grid": _grid,
    "cube": _cube,
    "nodes": _nodes,
    "arrow": lambda n, rng: (np.r_[:n, [n - 1] * n], np.r_[[0] * n, :n]),
    "random": lambda n, rng: _scattered(rng, np.full(n, 4)),
    "ragged": lambda n, rng: _scattered(rng, np.minimum(rng.zipf(1.7, n), 300) - 1),
    "dense tail": _dense_tail,
}


def _mesh_nodes(n, rng):
    """Nodes of one to seven unknowns. A few rows lack an entry that their node's others have."""
    node = np.repeat(np.arange(n), rng.integers(1, 8, n))[:n]
    rows, columns = np.hstack(
        [_scattered(rng, np.full(node[-1] + 1, 7)), _offsets(node[-1] + 1, 0)]
    )
    member = sp.csr_array((np.ones(n), (np.arange(n), node)))
    found = (member @ sp.csr_array((np.ones(len(rows)), (rows, columns))) @ member.T).tocoo()
    return np.array(found.coords)[:, rng.random(found.nnz) > 0.002]


def _runs(n, rng):
    """Rows of any length up to about a hundred, in stretches of consecutive columns."""
    rows, firsts = _scattered(rng, rng.integers(0, 8, n))
    lengths = rng.integers(1, 30, len(rows))
    return np.repeat(rows, lengths), np.concatenate(
        [*map(np.arange, firsts, firsts + lengths), []]
    ).astype(int)


# Only the CPU's plan treats these as no other.
CPU_PATTERNS = PATTERNS | {"mesh nodes": _mesh_nodes, "runs": _runs}


def triangle(pattern, n, lower=True, formats=(), is_complex=False, seed=0):
    """Diagonally dominant CSR by rows and by columns, in values that the formats hold."""
    rng = np.random.default_rng(seed)
    rows, columns = CPU_PATTERNS[pattern](n, rng)
    keep = (columns >= 0) & (columns < rows)
    A = sp.coo_array((np.ones(keep.sum()), (rows[keep], columns[keep])), shape=(n, n)).tocsr()
    A.data = numbers(A.nnz, rng, is_complex) / 2
    sums = np.maximum(abs(A).sum(axis=0), abs(A).sum(axis=1))
    A = (A + sp.diags_array((1 + sums) * np.sign(numbers(n, rng, is_complex)))).tocsr()
    A.data = representable(A.data, *formats)
    A = A if lower else A[::-1, ::-1]
    A.sort_indices()
    return sp.csr_array((A.data, A.indices.astype(np.int32), A.indptr.astype(np.int32)), A.shape)


def numbers(shape, rng=None, is_complex=False, formats=()):
    """Of either sign, with magnitudes from 1/2 to 1."""
    rng = rng or np.random.default_rng(1)
    parts = rng.uniform(0.5, 1, (2, *np.atleast_1d(shape)))
    parts *= rng.choice([-1, 1], parts.shape)
    return representable(parts[0] + 1j * parts[1] if is_complex else parts[0], *formats)


def counting(n):
    """The bidiagonal (1, -1), which turns a b of ones into 1, 2, 3, ..."""
    return (sp.eye_array(n) - sp.eye_array(n, k=-1)).tocsr()


def system(n=200, hermitian=True, is_complex=False):
    """A whole matrix: positive definite if Hermitian, else with an unsymmetric pattern."""
    lower = triangle("grid", n, is_complex=is_complex)
    upper = lower.conj().T if hermitian else triangle("random", n, False, (), is_complex, seed=2)
    A = sp.tril(lower, -1) + sp.triu(upper, 1)
    return (A + sp.diags_array(0.02 + abs(A).sum(axis=1))).tocsr()


def arrow(n, hub):
    """A diagonal with one dense row and column; positive definite."""
    row = sp.coo_array((np.full(n, 1 / n), (np.full(n, hub), np.arange(n))), shape=(n, n))
    return (row + row.T + 4 * sp.eye_array(n)).tocsr()


def operator(name, n, is_complex=False, **options):
    """A "solver", or the preconditioner of that name."""
    if name == "solver":
        return trisolve.TriangularSolver(triangle("grid", n, is_complex=is_complex), **options)
    A = system(n, name == "ic0", is_complex)
    if name == "superlu":
        return trisolve.from_superlu(splu(A[::-1].tocsc()), **options)
    return getattr(trisolve, name)(A + sp.eye_array(n), **options)


def restored(A, dtype):
    """CSR in any dtype, those included that SciPy will hold but not convert to."""
    result = A.copy()
    result.data = A.data.astype(dtype)
    return result


def _shuffled(A):
    A, order = A.tocoo(), np.random.default_rng(3).permutation(A.nnz)
    return sp.coo_array((A.data[order], (A.row[order], A.col[order])), A.shape)


def _duplicated(A):
    """Every other entry in three parts. They add up exactly in float64 if float32 holds A."""
    A = A.tocoo()
    copies = np.r_[: A.nnz, : A.nnz : 2, : A.nnz : 2]
    data = (
        A.data[copies] * np.r_[1 - np.arange(1, A.nnz + 1) % 2 / 2, [0.25] * (len(copies) - A.nnz)]
    )
    return _shuffled(sp.coo_array((data, (A.row[copies], A.col[copies])), A.shape))


def _unsorted(A):
    """CSR with duplicates and 64-bit indices."""
    A = _duplicated(A)
    order = np.argsort(A.row, kind="stable")
    indptr = np.searchsorted(A.row[order], np.arange(A.shape[0] + 1))
    return sp.csr_array((A.data[order], A.col[order].astype(np.int64), indptr), A.shape)


# Ways to list the entries of one matrix.
LISTINGS = {
    "csr": lambda A: sp.csr_array(A, copy=True),
    "csc": sp.csc_matrix,
    "coo": lambda A: sp.coo_array(A, copy=True),
    "shuffled": _shuffled,
    "duplicated": _duplicated,
    "unsorted": _unsorted,
}


def scrambled(A, seed=4):
    """A with its unknowns in random order, and that order."""
    order = np.random.default_rng(seed).permutation(A.shape[0])
    return sp.csr_array(A)[order][:, order], order
