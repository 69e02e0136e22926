"""General systems for ``linsolve``, solving them on a device, and judging the x that comes back."""

import gc
import sys
import tracemalloc
import weakref

import numpy as np
import patterns
import scipy.sparse as sp
from devices import host

import trisolve

METHODS = "cg", "gmres", "bicgstab"


def convection(side, peclet):
    line = sp.diags_array([-1.0 - peclet, 2, -1 + peclet], offsets=[-1, 0, 1], shape=(side, side))
    return sp.csr_array(sp.kronsum(line, line))


def laplacian(side):
    return convection(side, 0)


def floating(side):
    """The Laplacian with free ends, which is singular."""
    return sp.csr_array((A := laplacian(side)) - sp.diags_array(A.sum(axis=1)))


def cantilever(n):
    """A beam's fourth differences, clamped at one end. Its condition number is about n^4."""
    curvature = sp.diags_array([1.0, -2, 1], offsets=[-2, -1, 0], shape=(n, n))
    return sp.csr_array(curvature.T @ curvature)


def diagonal(A):
    return sp.diags_array(1 / A.diagonal(), format="csr")


def solver(device, A, M=None, **keywords):
    """M may be a builder."""
    if callable(M) and not hasattr(M, "shape"):
        M = device.matrix(M(A)) if M is diagonal else device.build(M, A)
    return trisolve.LinearSolver(device.matrix(A), M, device=device.name, **keywords)


def solved(device, S, b, trans="N", x0=None, **keywords):
    x = S.solve(b := device.array(b), trans, x0=device.array(x0), **keywords)
    assert type(x) is type(b)
    return host(x)


def residuals(A, x, b):
    """The 2-norm of b - A x over b's, as it is and with each row over its size."""
    wide = np.clongdouble if np.iscomplexobj(x) else np.longdouble
    A, x, b = sp.csr_array(A).astype(wide), x.astype(wide), np.asarray(b, wide)
    r, sizes = b - A @ x, abs(A).sum(axis=1)
    return [float(np.linalg.norm(r / d) / np.linalg.norm(b / d)) for d in (1, sizes)]


def assert_solves(A, x, b, rtol=1e-8):
    """A complex entry's size is that of its larger part, which is within a root of 2 of it."""
    for column, rhs in zip(x.reshape(len(x), -1).T, b.reshape(len(b), -1).T, strict=True):
        plain, scaled = residuals(A, column, rhs)
        assert plain <= rtol
        assert scaled <= rtol * (2**0.5 if A.dtype.kind == "c" else 1)


def tame(n, is_complex=False):
    """Unsymmetric COO with duplicates, in no order. Its condition number is below 8."""
    A = patterns.system(n, hermitian=False, is_complex=is_complex)
    return patterns.LISTINGS["duplicated"](A + sp.diags_array(A.diagonal()))


class Builds:
    """Counts the solvers that are made, and lists the recipes that their solves build."""

    def __init__(self, monkeypatch):
        self.solvers, self.recipes, self.guesses = [], [], []
        init, solve = trisolve.LinearSolver.__init__, trisolve.LinearSolver.solve

        def made(solver, *arguments, **keywords):
            init(solver, *arguments, **keywords)
            self.solvers.append(weakref.ref(solver))

        def solved(solver, *arguments, **keywords):
            x = solve(solver, *arguments, **keywords)
            self.recipes.append(solver.report.recipes)
            self.guesses.append(keywords.get("x0") is not None)
            return x

        monkeypatch.setattr(trisolve.LinearSolver, "__init__", made)
        monkeypatch.setattr(trisolve.LinearSolver, "solve", solved)


def adjoint(A, b, weights):
    """x and the gradients of ``weights @ x``, by the dense solve, for real COO."""
    dense = A.toarray()
    x, y = np.linalg.solve(dense, b), np.linalg.solve(dense.T, weights)
    return x, -y[A.row] * x[A.col], y


def assert_within(found, expected, A, rtol=1e-8):
    """A solve is off by at most the condition number times rtol, and a gradient takes two."""
    bound = 2 * np.linalg.cond(A.toarray()) * rtol
    for own, other in zip(found, expected, strict=True):
        assert np.linalg.norm(np.asarray(own) - other) <= bound * np.linalg.norm(other)


def growth(step):
    """The bytes that each of 1,000 steps leaks. Caches grow now and then, and a leak always."""
    sizes = []
    tracemalloc.start()
    try:
        for at in range(1001):
            step(at)
            if at % 200 == 0:
                gc.collect()  # With the next line, it empties what Python keeps for reuse.
                getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
                sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return np.diff(sizes).min() / 200
