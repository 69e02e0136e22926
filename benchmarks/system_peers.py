"""What a user could do instead of ``linsolve``. Each contestant takes a system and returns x."""

import importlib.util
import subprocess
import sys
from functools import partial

import pyamg
import scipy.sparse as sp
from isolation import HERE
from scipy.sparse.linalg import bicgstab, cg, gmres
from sksparse import cholmod
from systems import RESTART, RTOL, SPLU

RELEASE = "9758e36"
MOST_STEPS = 20_000


def released(checkout):
    """The package of another checkout, beside this one. By default it comes from git's history."""
    if not checkout and not (checkout := HERE / "build" / RELEASE).exists():
        command = f"git archive --prefix=build/{RELEASE}/ {RELEASE} trisolve | tar -x"
        subprocess.run(command, shell=True, check=True, cwd=HERE)
    spec = importlib.util.spec_from_file_location("released", checkout / "trisolve/__init__.py")
    sys.modules["released"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return package


def _in_scipy(build, system):
    """One contestant for each of SciPy's solvers that suits."""
    long = partial(gmres, restart=RESTART, maxiter=MOST_STEPS // RESTART)
    solvers = {"bicgstab": partial(bicgstab, maxiter=MOST_STEPS), "gmres": long}
    if system.is_hermitian:  # It often copes with an indefinite A too.
        solvers = {"cg": partial(cg, maxiter=MOST_STEPS)} | ({} if system.cholesky else solvers)

    def solve(solver):
        return solver(system.A, system.b, M=build(system.A), rtol=RTOL)[0]

    return {method: partial(solve, solver) for method, solver in solvers.items()}


def contestants(system, package):
    """Peer -> variant -> call. PyAMG is given no near null space, since the others get only A."""
    A, b = system.A, system.b
    symmetry = "hermitian" if system.cholesky else "nonsymmetric"
    kinds = {
        "classical": pyamg.ruge_stuben_solver,
        "aggregation": partial(pyamg.smoothed_aggregation_solver, symmetry=symmetry),
    }
    kinds |= {} if system.cholesky else {"AIR": pyamg.air_solver}
    multigrid = {}
    for name, kind in kinds.items():
        own = _in_scipy(lambda A, kind=kind: kind(A.copy()).aspreconditioner(), system)
        multigrid[name] = next(iter(own.values()))
    orders = list(SPLU)[:: 1 if A.diagonal().all() else -1]
    return {
        "released": _in_scipy(package.preconditioner, system),
        "no fill": _in_scipy(package.ic0 if system.cholesky else package.ilu0, system),
        "diagonal": _in_scipy(lambda A: sp.diags_array(1 / A.diagonal()), system),
        "PyAMG": multigrid,
        "splu": {name: lambda name=name: SPLU[name](A).solve(b) for name in orders},
    }


def by_cholmod(system):
    """scikit-sparse changed its interface at 0.5."""
    A = sp.csc_matrix(system.A)
    if hasattr(cholmod, "cho_factor"):
        return cholmod.cho_factor(A).solve(system.b)
    return cholmod.cholesky(A)(system.b)
