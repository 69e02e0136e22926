"""The stored form of solvers: a version, host triangles and options, in plain types only.

Whatever a release wrote must load in every later one. A change of layout takes a new ``VERSION``,
a migration in ``checked_state`` and a new fixture in ``tests/data``.
"""

import pickle
import re
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._data.formats import as_dtype
from .._data.triangle import Triangle, triangle_of
from .._data.validation import working_dtype
from .factor import Factor

VERSION = 2


def checked_state(state: dict[str, Any]) -> dict[str, Any]:
    """The state in today's format."""
    if state["version"] == 1:  # It had no ic0 that read one triangle alone.
        state = {**state, "version": 2, "reads_lower": None}
    if state["version"] != VERSION:
        raise pickle.UnpicklingError(
            f"this solver was stored in format {state['version']} and this release reads format "
            f"{VERSION}; upgrade trisolve"
        )
    return state


def damaged(fault: str) -> ValueError:
    return ValueError(f"the stored data is damaged: {fault}; build it again from the matrix")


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
    try:
        matrix = sp.csr_array((state["data"], state["indices"], state["indptr"]), shape=(n, n))
        triangle = triangle_of(matrix, state["lower"], unit=False, check=True)
    except ValueError as error:
        raise damaged(re.split("[.;] ", str(error))[0]) from None  # The cause, without its remedy.
    if working_dtype(dtype := as_dtype(state["dtype"])) != triangle.data.dtype:
        raise damaged(f"a matrix of {dtype} has values of {triangle.data.dtype}")
    return replace(triangle, dtype=dtype)
