"""The matrices that the benchmarks share. Each case is built when it is called."""

from functools import cache, partial, reduce
from pathlib import Path

import ml_dtypes
import numpy as np
import scipy.io
import scipy.sparse as sp
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu
from scipy.spatial import Delaunay, KDTree

LARGEST = "3-D 7-point 256^3"
NARROW = "float32", "float16", "bfloat16"
BATCH = "a batch of 4,096 trees"
JOB = "job, "  # Begins the name of a whole system.
FEWEST_ROWS = 10_000  # With fewer, a GPU's time is mostly that of a launch.
GPU_COLUMNS = 3, 8, 64
GPU_ORDERINGS = NATURAL, COLOURED = "natural", "multicolour"
CHAIN, CHAIN_BEHIND = "bidiagonal 10^6", "bidiagonal behind 300,000 rows"


def tidy(matrix):
    """Sorted CSR with 32-bit indices, which every peer takes."""
    matrix = sp.csr_array(matrix)
    matrix.sum_duplicates()
    arrays = matrix.data, matrix.indices.astype(np.int32), matrix.indptr.astype(np.int32)
    return sp.csr_array(arrays, shape=matrix.shape)


def with_stored_diagonal(matrix):
    """PETSc refuses to factorise without one."""
    matrix, rows = matrix.tocoo(), np.arange(matrix.shape[0])
    positions = np.r_[matrix.row, rows], np.r_[matrix.col, rows]
    return tidy(sp.coo_array((np.r_[matrix.data, 0.0 * rows], positions), matrix.shape))


def poisson(side, dimensions):
    """The 5-point or 7-point Laplacian."""
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return tidy(reduce(partial(sp.kronsum, format="csr"), [line] * dimensions))


def grid(side, dimensions):
    return tidy(sp.tril(poisson(side, dimensions)))


def box_stencil(side):
    line = sp.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    box = reduce(partial(sp.kron, format="csr"), [line] * 3)
    box.eliminate_zeros()
    return tidy(sp.tril(27 * sp.eye_array(side**3) - box))


def red_black(side):
    order = np.argsort(np.indices((side, side)).sum(axis=0).ravel() % 2, kind="stable")
    return tidy(sp.tril(poisson(side, 2)[order][:, order]))


def random_triangle(n, per_row=8):
    rng = np.random.default_rng(0)
    rows = np.repeat(np.arange(1, n), per_row)
    entries = rng.uniform(-1, 1, len(rows)), (rows, rng.integers(rows))
    return tidy(sp.coo_array(entries, shape=(n, n)) + per_row * sp.eye_array(n))


@cache
def _lu(side):
    return splu(poisson(side, 2).tocsc())


def lu_factor(side, name):
    return tidy(getattr(_lu(side), name))


def bidiagonal(n):
    return tidy(sp.diags_array([-1.0, 2.0], offsets=[-1, 0], shape=(n, n)))


def chain_behind(n, free):
    """A bidiagonal chain after rows that need nothing, for whose sake every block is launched."""
    return tidy(sp.block_diag([2 * sp.eye_array(free), bidiagonal(n)]))


def river(n):
    """A drainage network, upstream first: each reach flows into one of the next few."""
    rng, reaches = np.random.default_rng(0), np.arange(n - 1)
    downstream = np.minimum(reaches + rng.geometric(0.3, n - 1), n - 1)
    flows = sp.coo_array((-rng.uniform(0.2, 0.9, n - 1), (downstream, reaches)), shape=(n, n))
    return tidy(flows + sp.eye_array(n))


def neighbours(n, per_row=15):
    """As in Vecchia's factor of a Gaussian process: a row needs a few of the earlier points."""
    rng, rows = np.random.default_rng(0), np.repeat(np.arange(1, n), per_row - 1)
    columns = rows - 1 - rng.integers(np.minimum(rows, 2000))
    entries = sp.coo_array((rng.uniform(-1, 1, len(rows)), (rows, columns)), shape=(n, n))
    return tidy(entries + per_row * sp.eye_array(n))


def vecchia(n, per_row=12):
    """Random points of a square, each of which needs the nearest of some earlier ones."""
    rng, rows, columns = np.random.default_rng(0), [], []
    points, first = rng.random((n, 2)), per_row
    while first < n:
        stop = min(first + first // 4, n)
        columns.append(KDTree(points[:first]).query(points[first:stop], per_row - 1)[1].ravel())
        rows.append(np.repeat(np.arange(first, stop), per_row - 1))
        first = stop
    rows, columns = np.concatenate(rows), np.concatenate(columns)
    entries = sp.coo_array((-rng.uniform(0, 2, len(rows)), (rows, columns)), shape=(n, n))
    return tidy(entries + per_row * sp.eye_array(n))


def generated(toy=False):
    """Name -> builder. Toy sizes are for trying a script out, under the same names."""
    plane, cube, big, lu, rows = (24, 8, 9, 12, 600) if toy else (1000, 100, 256, 300, 10**6)
    return {
        "2-D 5-point 1000^2": partial(grid, plane, 2),
        "3-D 7-point 100^3": partial(grid, cube, 3),
        "3-D 27-point 100^3": partial(box_stencil, cube),
        "red-black 1000^2": partial(red_black, plane),
        "random 10^6": partial(random_triangle, rows),
        "L of splu 300^2": partial(lu_factor, lu, "L"),
        "U of splu 300^2": partial(lu_factor, lu, "U"),
        CHAIN: partial(bidiagonal, rows),
        LARGEST: partial(grid, big, 3),
    }


def delaunay(count, dimensions, ordered=True):
    """Random points in a box, and a graph Laplacian, shifted a little, on their Delaunay mesh.

    They are in reverse Cuthill-McKee order, or else as they were drawn, which has no locality.
    """
    points = np.random.default_rng(0).random((count, dimensions))
    cells = Delaunay(points).simplices
    pairs = np.repeat(cells, dimensions + 1, axis=1).ravel(), np.tile(cells, dimensions + 1).ravel()
    edges = sp.coo_array((np.ones(len(pairs[0])), pairs)).tocsr()
    edges.data[:] = 1  # The diagonal too.
    matrix = tidy(sp.diags_array(edges.sum(axis=1) + 1e-3) - edges)
    order = reverse_cuthill_mckee(matrix, symmetric_mode=True) if ordered else slice(None)
    return points[order], tidy(matrix[order][:, order])


def mesh(points, dimensions, ordered=True):
    return delaunay(points, dimensions, ordered)[1]


def coupled_mesh(nodes):
    """A mesh in space with three unknowns at each node, which are all coupled, as in elasticity."""
    return tidy(sp.kron(mesh(nodes, 3), np.eye(3) + 0.25, "csr"))


def meshes(toy=False):
    """Name -> builder of a whole matrix."""
    plane, space = (300, 100) if toy else (500_000, 200_000)
    return {
        "2-D mesh": partial(mesh, plane, 2),
        "3-D mesh": partial(mesh, space, 3),
        "3-D mesh, unordered": partial(mesh, space, 3, ordered=False),
    }


def mid_size(toy=False):
    """Name -> builder, for triangles of 10^4 to 400,000 rows. Most of them fit a cache."""
    shapes = {
        "2-D 5-point {}^2": (partial(grid, dimensions=2), 100, 316, 600),
        "3-D 7-point {}^3": (partial(grid, dimensions=3), 22, 46, 71),
        "3-D 27-point {}^3": (box_stencil, 30, 60),
        "red-black {}^2": (red_black, 316),
        "random {:,}": (random_triangle, 10**5),
    }
    return {
        name.format(size): partial(build, 6 if toy else size)
        for name, (build, *sizes) in shapes.items()
        for size in sizes
    }


def convection(side):
    """Diffusion and an upwind flow along the diagonal of a cube, at a cell Peclet number of 1/2."""
    line = sp.diags_array([-1.5, 2.5, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return tidy(reduce(partial(sp.kronsum, format="csr"), [line] * 3))


def jobs(toy=False):
    """Name -> builder of a whole matrix."""

    def box(side):
        lower = box_stencil(side)
        return tidy(lower + sp.triu(lower.T, 1))

    plane, cube = (6, 4) if toy else (1000, 100)
    return {
        f"{JOB}2-D 5-point 1000^2": partial(poisson, plane, 2),
        f"{JOB}3-D 7-point 100^3": partial(poisson, cube, 3),
        f"{JOB}3-D 27-point 100^3": partial(box, cube),
        f"{JOB}3-D convection 100^3": partial(convection, cube),
    }


def batch_items(toy):
    return 3 if toy else 4096


def matrix_files(folder):
    """Name -> path, for the Matrix Market files of a folder or of None."""
    paths = (
        sorted(Path(folder).glob("*.mtx*"), key=lambda path: path.name.lower()) if folder else []
    )
    return {path.name.partition(".mtx")[0]: path for path in paths}


def read(path):
    return tidy(scipy.io.mmread(path))


def real_matrix(path, min_rows=0):
    """The matrix of a file if it is real and has a full diagonal, else None."""
    rows, _, _, _, field, _ = scipy.io.mminfo(path)
    if rows >= min_rows and field != "complex" and (matrix := read(path)).diagonal().all():
        return tidy(matrix.astype(np.float64))
    return None


def triangle(name, folder, toy=False, min_rows=0):
    """A generated case, the batch as one matrix, or the lower triangle of a mesh or a file."""
    if name == BATCH:
        tree, scales = river(256), np.linspace(1, 2, batch_items(toy))
        return tidy(sp.kron(sp.diags_array(scales), tree, "csr"))
    if name in generated():
        return generated(toy)[name]()
    if name == CHAIN_BEHIND:
        return chain_behind(600, 2000) if toy else chain_behind(10**6, 300_000)
    if name in meshes():
        return tidy(sp.tril(meshes(toy)[name]()))
    matrix = real_matrix(matrix_files(folder)[name], min_rows)
    return None if matrix is None else tidy(sp.tril(matrix))


def whole(name, folder, toy=False):
    """One of the ``jobs`` or the ``meshes``, or a ``real_matrix``."""
    if name.removeprefix(JOB) in meshes():
        return meshes(toy)[name.removeprefix(JOB)]()
    if name in jobs():
        return jobs(toy)[name]()
    return real_matrix(matrix_files(folder)[name.removeprefix(JOB)])


def names(folder):
    return [*generated(), *matrix_files(folder)]


def triangles(folder, toy=False, min_rows=0, without=(), more=()):
    """(name, triangle) for every case, and for ``more``."""
    for name in *names(folder), *more:
        if name not in without and (found := triangle(name, folder, toy, min_rows)) is not None:
            yield name, found


def tamed(triangle):
    """The same pattern with a dominant diagonal, in values that every format holds unscaled."""
    lengths = np.diff(triangle.indptr)
    result = triangle.copy()
    result.data = np.repeat(-(2.0 ** -np.ceil(np.log2(lengths))), lengths)
    result.setdiag(1.0)
    return result


def error_bound(triangle, dtype="float64"):
    """For the normwise backward error of a solve with the matrix and x in this format."""
    arithmetic = np.finfo(np.float64 if dtype == "float64" else np.float32).eps
    rounding = float(ml_dtypes.finfo(np.dtype(dtype)).eps)
    return (np.diff(triangle.indptr).max() + 4) * float(arithmetic) + 2 * rounding


def is_lower(triangle):
    return np.array_equal(triangle.indices[triangle.indptr[1:] - 1], np.arange(triangle.shape[0]))


def right_hand_side(triangle, columns=None):
    """A b whose solution is of order one."""
    n = triangle.shape[0]
    return triangle @ np.random.default_rng(1).uniform(-1, 1, (n, columns) if columns else n)


def csr_bytes(triangle, itemsize=8):
    return triangle.nnz * (itemsize + 4) + 4 * (triangle.shape[0] + 1)
