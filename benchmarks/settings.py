"""The settings that trisolve and its peers may choose from: name -> set-up.

A set-up returns the arguments of ``System.steps``.
"""

from contextlib import suppress
from functools import partial
from itertools import product

import cases
import ilupp
import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import LinearOperator, spilu

import trisolve


def own(system):
    def set_up(build, *arguments, **keywords):
        return lambda: (build(system.A, *arguments, **keywords),)

    found = {}
    for modified, fill, ordering in product((0, 0.99), (0, 1, 2, 4), (None, "rcm")):
        name = f"{fill}" + " rcm" * bool(ordering) + " mod" * bool(modified)
        found[name] = set_up(system.builder, fill, ordering=ordering, modified=modified)
    found["0 colour"] = set_up(system.builder, ordering="multicolor")
    return found | {"ssor": set_up(trisolve.ssor)}


def of_ilupp(system):
    """It has no ordering, so SciPy permutes its system; and no shift, so it may have IC(0)'s."""
    kinds = {"ILU0": ilupp.ILU0Preconditioner}
    for kind, threshold in product(("ILUT", "ILUC"), (0.1, 0.01, 0.001)):
        build = getattr(ilupp, f"{kind}Preconditioner")
        kinds[f"{kind} {threshold}"] = partial(build, threshold=threshold)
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
        with suppress(np.linalg.LinAlgError):
            shifts.add(system.builder(system.A, ordering=ordering).shift or 0)
        for shift, (kind, build) in product(sorted(shifts, reverse=True), kinds.items()):
            name = kind + " rcm" * bool(ordering) + " shifted" * bool(shift)
            found[name] = partial(set_up, build, bool(ordering), shift)
    return found


def of_scipy(system):
    def incomplete():  # It is never symmetric.
        A = system.A
        return LinearOperator(A.shape, spilu(A.tocsc()).solve, dtype=float), None, False

    return {"none": lambda: (None,), "spilu": incomplete}
