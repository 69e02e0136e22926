"""Matrices of any size on which a plain matching or minimum degree takes quadratic work."""

import hard_problems
import numpy as np
import scipy.sparse as sp


def shuffled(A):
    return sp.csr_array(A)[np.random.default_rng(0).permutation(A.shape[0])].sorted_indices()


def flow(n, strength=5.0, dimensions=2, noise=0.0):
    """Central differences for convection on about n points, each entry times a random factor."""
    side = round(n ** (1 / dimensions))
    values = [-1 - strength, 2, strength - 1]
    A = line = sp.diags_array(values, offsets=[-1, 0, 1], shape=(side, side))
    for _ in range(dimensions - 1):
        A = sp.kronsum(A, line, "csr")
    A.data *= np.exp(np.random.default_rng(0).uniform(-noise, noise, A.nnz))
    return A


def bordered(A):
    """With a dense last row and column, as a constraint gives."""
    border = np.full((1, A.shape[0]), 0.5)
    return sp.block_array([[A, border.T], [border, None]], format="csr")


def dense_rows(n, places=(0,), offsets=(0, 1)):
    """Rows like 1 + i / n, put among those of a bidiagonal of ones and of random numbers."""
    bands = [np.ones(n), np.random.default_rng(0).uniform(0.5, 1.5, n)]
    rest = sp.dia_array((bands, offsets), (n - len(places), n))
    dense = [(1 + np.arange(n) / n) ** (1 + power) for power in range(len(places))]
    order = np.insert(np.arange(len(places), n), places, np.arange(len(places)))
    return sp.vstack([sp.csr_array(dense), rest], "csr")[order]


def _graph(n, first, second):
    """A diagonally dominant matrix with these edges."""
    edges = sp.csr_array((np.ones(len(first)), (first, second)), (n, n))
    edges = edges + edges.T
    return sp.csr_array(sp.diags_array(1 + 2 * edges.sum(axis=1)) - edges)


def with_hubs(n, degree, count, seed=0):
    """A chain, of which so many vertices have so many other neighbours."""
    rng = np.random.default_rng(seed)
    hubs = rng.choice(n, int(count), replace=False).repeat(int(degree))
    return _graph(n, np.r_[: n - 1, hubs], np.r_[1:n, rng.integers(n, size=len(hubs))])


def scale_free(n, links):
    """Each vertex links to some earlier ones, and prefers the oldest."""
    later = np.arange(1, n).repeat(links)
    return _graph(n, later, (later * np.random.default_rng(0).random(len(later)) ** 2).astype(int))


FLOWS = {
    "a flow": flow,
    "a fast flow": lambda n: flow(n, 50.0),
    "a flow in a cube": lambda n: flow(n, 8.0, 3),
    "a nearly even flow": lambda n: flow(n, noise=0.01),
    "a rough flow": lambda n: flow(n, noise=0.5),
    "a rough flow in a cube": lambda n: flow(n, 8.0, 3, 0.3),
    "a rough flow with a border": lambda n: bordered(flow(n, noise=0.5)),
    "a shuffled flow": lambda n: shuffled(flow(n)),
}
TIES = {
    "a shuffled cube of ones": lambda n: shuffled((flow(n, dimensions=3) != 0) * 1.0),
    "a shuffled saddle point": lambda n: shuffled(hard_problems.saddle_point(int(n**0.5 / 1.7), 2)),
}
DENSE = {
    "a dense first row": dense_rows,
    "a dense row over lower bands": lambda n: dense_rows(n, offsets=(0, -1)),
    "a dense middle row": lambda n: dense_rows(n, [n // 2]),
    "a dense last row": lambda n: dense_rows(n, [n - 1]),
    "three dense rows": lambda n: dense_rows(n, [0, n // 3, n - 3]),
    "a dense column": lambda n: dense_rows(n).T.tocsr(),
}
GRAPHS = {
    "hubs": lambda n: with_hubs(n, 9 * n**0.5, n**0.5 / 9),
    "many hubs": lambda n: with_hubs(n, 9 * n**0.5, n**0.5),
    "ten hubs": lambda n: with_hubs(n, 9 * n**0.5, 10),
    "small hubs": lambda n: with_hubs(n, 2 * n**0.5, n**0.5 / 2),
    "scale-free": lambda n: scale_free(n, 2),
    "denser and scale-free": lambda n: scale_free(n, 5),
}


def lopsided_flow(n):
    """With one entry more, no scaling makes it symmetric, and its ties are broken in any order."""
    A = flow(n)
    return A + sp.csr_array(([1e-3], ([0], [2])), A.shape)
