"""The stored form of solvers: a version, host triangles and options, in plain types only.

Whatever a release wrote must load in every later one. A change of layout takes a new ``VERSION``,
a migration in ``checked_state`` and a new fixture in ``tests/data``.
"""

import pickle
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._data.formats import as_dtype
from .._data.triangle import Triangle, triangle_of
from .factor import Factor

VERSION = 1


def checked_state(state: dict[str, Any]) -> dict[str, Any]:
    if state["version"] != VERSION:
        raise pickle.UnpicklingError(
            f"this solver was stored in format {state['version']} and this release reads format "
            f"{VERSION}; upgrade trisolve"
        )
    return state


def dump_options(factor: Factor) -> dict[str, Any]:
    """A solver that followed its matrix to a GPU is stored as one for the current GPU."""
    options = {
        name: value.name if isinstance(value, np.dtype) else value
        for name, value in vars(factor.options).items()
    }
    return {**options, "device": options["device"] or factor.backend.name.partition(":")[0]}


def dump_triangle(triangle: Triangle) -> dict[str, Any]:
    return {**vars(triangle), "dtype": triangle.dtype.name}


def load_triangle(state: dict[str, Any]) -> Triangle:
    """The stored arrays pass the gate again: a damaged file must not reach a kernel."""
    n = len(state["indptr"]) - 1
    matrix = sp.csr_array((state["data"], state["indices"], state["indptr"]), shape=(n, n))
    triangle = triangle_of(matrix, state["lower"], unit=False, check=True)
    return replace(triangle, dtype=as_dtype(state["dtype"]))
