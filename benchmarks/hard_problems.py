"""Matrices for which factors with a level of fill fail, crawl or are not worth their set-up."""

from functools import partial

import cases
import numpy as np
import scipy.sparse as sp


def differences(side, dimensions):
    """For each axis, the differences along the edges of a grid whose boundary is fixed."""
    line = sp.eye_array(side + 1, side) - sp.eye_array(side + 1, side, k=-1)
    return [
        sp.kron(
            sp.eye_array(side**axis),
            sp.kron(line, sp.eye_array(side ** (dimensions - 1 - axis)), "csr"),
            "csr",
        )
        for axis in range(dimensions)
    ]


def random_diffusion(side, decades=9, dimensions=2):
    """Each edge's coefficient is random over so many decades."""
    gradient = sp.vstack(differences(side, dimensions))
    coefficients = 10 ** np.random.default_rng(0).uniform(0, decades, gradient.shape[0])
    return cases.tidy(gradient.T @ sp.diags_array(coefficients) @ gradient)


def helmholtz(side, points_a_wave=12, dimensions=2):
    """With reflecting walls and no damping."""
    wave = (2 * np.pi / points_a_wave) ** 2 * sp.eye_array(side**dimensions)
    return cases.tidy(cases.poisson(side, dimensions) - wave)


def optimal_control(side, cost=1e-4, dimensions=2):
    """The state, the control and the multiplier of a Poisson equation."""
    K = cases.poisson(side, dimensions)
    mass = sp.eye_array(K.shape[0]) / (side + 1) ** 2
    blocks = [[mass, None, K], [None, cost * mass, -mass], [K, -mass, None]]
    return cases.tidy(sp.block_array(blocks))


def saddle_point(side, dimensions=3):
    """Darcy flow: a flux on each edge, and a pressure at each point."""
    gradient = sp.vstack(differences(side, dimensions))
    return cases.tidy(
        sp.block_array([[sp.eye_array(gradient.shape[0]), gradient], [gradient.T, None]])
    )


def scale_free(n, edges_a_vertex=4):
    """A graph's Laplacian plus 0.001 I. The share of vertices of degree d falls as d^-3."""
    ends = (n * np.random.default_rng(0).random((2, edges_a_vertex * n)) ** 2).astype(np.int32)
    edges = sp.coo_array((np.ones(ends.shape[1]), ends), shape=(n, n))
    edges = edges + edges.T
    return cases.tidy(sp.diags_array(edges.sum(axis=1) + 1e-3) - edges)


def queues(side):
    """The generator of a Markov chain of two queues in tandem, without one state."""
    up, same = sp.eye_array(side, k=1), sp.eye_array(side)
    rates = sp.kron(up, same) + sp.kron(up.T, up) + 1.02 * sp.kron(same, up.T)
    return cases.tidy(sp.csr_array(sp.diags_array(rates.sum(axis=1)) - rates).T[1:, 1:])


def problems(toy=False):
    """Name -> builder."""
    return {
        "9 decades": partial(random_diffusion, 8 if toy else 270),
        "Helmholtz": partial(helmholtz, 8 if toy else 90),
        "optimal control": partial(optimal_control, 5 if toy else 110),
        "3-D saddle point": partial(saddle_point, 3 if toy else 24),
        "scale-free graph": partial(scale_free, 200 if toy else 200_000),
        "Markov chain": partial(queues, 8 if toy else 300),
    }
