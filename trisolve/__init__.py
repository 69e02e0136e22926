"""Sparse triangular solves on the GPU and the CPU, in float64, float32, float16 and bfloat16."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from ._calls.builders import ic, ic0, ilu, ilu0, preconditioner, ssor
from ._calls.linear_solver import LinearSolver, linsolve
from ._calls.report import ConvergenceError
from ._data.formats import is_nan_exact, sentinel
from ._preconditioner import Preconditioner
from ._preconditioner.given import from_factors, from_superlu
from ._refine.backward_error import backward_error
from ._refine.refine import Refinement, refine
from ._solve.one_shot import spsolve_triangular
from ._solve.pattern import Pattern
from ._solve.solver import TriangularSolver

__version__ = "0.2.0"
__all__ = [
    "ConvergenceError",
    "LinearSolver",
    "Pattern",
    "Preconditioner",
    "Refinement",
    "TriangularSolver",
    "backward_error",
    "from_factors",
    "from_superlu",
    "ic",
    "ic0",
    "ilu",
    "ilu0",
    "is_nan_exact",
    "linsolve",
    "preconditioner",
    "refine",
    "sentinel",
    "spsolve_triangular",
    "ssor",
]


def __getattr__(name: str) -> _ModuleType:
    """``trisolve.torch`` and ``trisolve.jax`` load a framework, so they wait to be asked for."""
    if name in ("torch", "jax"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
