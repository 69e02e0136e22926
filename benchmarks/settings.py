"""The settings that trisolve and its peers may choose from: name -> set-up.

A set-up returns the arguments of ``System.steps``.
"""

from functools import partial
from itertools import product

import cases
import ilupp
import pyamg
import scipy.sparse as sp
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import LinearOperator, spilu, splu

import trisolve


def chosen(system):
    return {"": lambda: (trisolve.preconditioner(system.A),)}


def own(system):
    """The likelier come first, so that a search gives up early on the rest."""

    def set_up(build, *arguments, **keywords):
        return lambda: (build(system.A, *arguments, **keywords),)

    found, shares = {}, (0, 0.99) if system.cholesky else (0,)
    matching = {} if system.A.diagonal().all() else {"matching": True}
    kinds = [({"drop": drop}, (None, "rcm")) for drop in (1e-2, 3e-2, 0.1, 3e-3, 1e-3, 1e-4)]
    kinds += [({"drop": drop}, ("amd",)) for drop in (1e-2, 1e-3, 1e-4, 1e-5)]
    kinds += [({"fill": fill}, (None, "rcm")) for fill in (0, 1, 2, 4)]
    for kind, orderings in kinds:
        for ordering, share in product(orderings, shares):
            ((keyword, value),) = kind.items()
            name = f"{keyword} {value:g}" + f" {ordering}" * bool(ordering) + " mod" * bool(share)
            keywords = kind | {"ordering": ordering, "modified": share}
            found[name + " match" * bool(matching)] = set_up(system.builder, **keywords, **matching)
            if matching and ordering == "rcm":
                found[name] = set_up(system.builder, **keywords)
    found["colour"] = set_up(system.builder, ordering="multicolor")
    return found | {"ssor": set_up(trisolve.ssor)}


def of_ilupp(system):
    """It has no ordering, so SciPy permutes its system; and no shift, so it may have IC(0)'s."""
    kinds = {"ILU0": ilupp.ILU0Preconditioner}
    for kind, threshold in product(("ILUT", "ILUC"), (0.1, 0.01, 0.001)):
        build = getattr(ilupp, f"{kind}Preconditioner")
        kinds[f"{kind} {threshold}"] = partial(build, threshold=threshold)
    for threshold in 0.1, 0.01, 0.001, 0.0001:
        kinds[f"ILU++ {threshold}"] = partial(ilupp.ILUppPreconditioner, threshold=threshold)
    if system.cholesky:
        kinds = {"IChol0": ilupp.IChol0Preconditioner}
        for more, threshold in [(0, 0), (2, 0), (5, 0.001), (20, 0.01), (20, 0.001), (50, 0.0001)]:
            build = partial(ilupp.ICholTPreconditioner, add_fill_in=more, threshold=threshold)
            kinds[f"ICholT {more} {threshold}"] = build

    whole = cases.with_stored_diagonal(system.A)

    def rcm():
        order = reverse_cuthill_mckee(system.A, symmetric_mode=system.cholesky)
        return order, whole[order][:, order].sorted_indices()

    def set_up(build, permutes, shift):
        permuted = rcm() if permutes else None
        A = permuted[1] if permutes else whole
        A = A + shift * sp.diags_array(A.diagonal()) if shift else A
        return build(sp.csr_matrix(A)), permuted

    found = {}
    for ordering in None, "rcm":
        shifts = {0}
        if system.cholesky:
            shifts.add(trisolve.ic(system.A, ordering=ordering).shift)
        for shift, (kind, build) in product(sorted(shifts, reverse=True), kinds.items()):
            name = kind + " rcm" * bool(ordering) + " shifted" * bool(shift)
            found[name] = partial(set_up, build, bool(ordering), shift)
    return found


def of_spilu(system):
    def incomplete():  # It is never symmetric.
        A = system.A
        return LinearOperator(A.shape, spilu(A.tocsc()).solve, dtype=float), None, False

    return {"": incomplete}


def of_splu(system):
    symmetric = {"diag_pivot_thresh": 0.001, "options": {"SymmetricMode": True}}
    return {
        "symmetric": lambda: (splu(system.A.tocsc(), "MMD_AT_PLUS_A", **symmetric),),
        "default": lambda: (splu(system.A.tocsc()),),
    }


def of_pyamg(system):
    """It is given no near null space, since the others are given only A."""
    symmetry = "hermitian" if system.cholesky else "nonsymmetric"
    kinds = {
        "classical": pyamg.ruge_stuben_solver,
        "aggregation": partial(pyamg.smoothed_aggregation_solver, symmetry=symmetry),
    }
    kinds |= {} if system.cholesky else {"AIR": pyamg.air_solver}

    def set_up(build):
        return (build(system.A.copy()).aspreconditioner(),)

    return {name: partial(set_up, build) for name, build in kinds.items()}


def of_none(system):
    return {"": lambda: (None,)}
