"""Sequences of systems, and the ways to get through one. Each way yields an x for each system."""

from functools import partial

import cases
import finite_elements
import hard_problems
import numpy as np
import scipy.sparse as sp
from system_peers import MOST_STEPS
from systems import RTOL, SPLU

import trisolve


def stiff_reaction(side, count):
    """Linearly implicit Euler steps for u' = div((0.01 + u^2) grad u) + 100 u^2 (1 - u).

    A front runs out from a corner of the unit square, and the steps grow longer.
    """
    gradient = (side * sp.vstack(hard_problems.differences(side, 2))).tocsr()
    mean, x = abs(gradient) / (2 * side), (np.arange(side) + 1) / side
    u, found = np.exp(-20 * np.add.outer((x - 0.2) ** 2, (x - 0.2) ** 2)).ravel(), []
    for dt in np.geomspace(2e-4, 5e-3, count):
        diffusion = gradient.T @ sp.diags_array(0.01 + mean @ u**2) @ gradient
        A = cases.tidy(sp.diags_array(1 + 100 * dt * u**2) + dt * diffusion)
        found.append((A, b := u + 100 * dt * u**2))
        u = SPLU["symmetric"](A).solve(b)
    return found


def many_loads(side, count):
    A, rng = hard_problems.random_diffusion(side, decades=2), np.random.default_rng(0)
    return [(A, rng.standard_normal(A.shape[0])) for _ in range(count)]


def builders(toy):
    """Name -> what gives the list of (A, b). An A that has not changed is the same object."""
    return {
        "Newton's steps for a driven cavity": partial(finite_elements.cavity, 6 if toy else 56),
        "a stiff time integration": partial(stiff_reaction, *((8, 3) if toy else (250, 40))),
        "500 right-hand sides": partial(many_loads, *((8, 3) if toy else (150, 500))),
    }


def _each(systems, first, following, solve):
    """``first`` makes something of a matrix, and ``following`` of that and the next matrix."""
    made, last = first(systems[0][0]), systems[0][0]
    for A, b in systems:
        made, last = made if A is last else following(made, A), A
        yield solve(made, b)


def by_ladder(systems):
    def updated(solver, A):
        solver.update(A)
        return solver

    return _each(systems, trisolve.LinearSolver, updated, trisolve.LinearSolver.solve)


def _by_rule(renewed, systems):
    def solver(A, M):
        return trisolve.LinearSolver(A, M, rtol=RTOL, maxiter=MOST_STEPS)

    return _each(
        systems,
        lambda A: solver(A, trisolve.preconditioner(A)),
        lambda last, A: solver(A, renewed(last.M, A)),
        trisolve.LinearSolver.solve,
    )


def _by_splu(factorise, systems):
    return _each(systems, factorise, lambda _, A: factorise(A), lambda lu, b: lu.solve(b))


# Rule -> variant -> way. The first three start from ``preconditioner(A)``, in ``linsolve``'s loops.
RULES = {
    "splu": {name: partial(_by_splu, factorise) for name, factorise in SPLU.items()},
    "rebuild": {"": partial(_by_rule, lambda _, A: trisolve.preconditioner(A))},
    "refactorise": {"": partial(_by_rule, lambda M, A: M.with_values(A))},
    "keep": {"": partial(_by_rule, lambda M, _: M)},
}
