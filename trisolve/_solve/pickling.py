"""The stored form of solvers: a version, host triangles and options, in plain types only.

Whatever a release wrote must load in every later one. A change of layout takes a new ``VERSION``,
a migration in ``_ADDED`` and a new fixture in ``tests/pickles``.
"""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from .._data.arrays import to_host
from .._data.formats import as_dtype
from .._data.options import Options
from .._data.sparsity import Permutation, Sparsity
from .._data.triangle import Triangle, triangle_of
from .._data.validation import as_permutation, canonical, working_dtype
from .._types import HostArray
from .reading import Source
from .values import Values

VERSION = 10
# What each format added, with the value that an older state stands for.
_ADDED: dict[int, dict[str, Any]] = {
    2: {"reads_lower": None},
    3: {"order": None},
    4: {"offsets": None},
    5: {"fill": 0, "is_fill": [], "modified": 0, "factor_precision": None},
    6: {"upper_positions": None, "underflows": 0},
    7: {"equilibration": None},  # A pattern also has bytes in place of its arrays.
    8: {"drop": None, "matching": False, "ordering": None, "pattern": None}
    | {"replaced_pivots": 0, "instability": None},
    9: {"ladder": {}},  # A LinearSolver's account has more keys too, each with a default.
    10: {},  # And more again, for a matrix that changes between solves.
}


def checked_state(state: dict[str, Any]) -> dict[str, Any]:
    """The state in today's format."""
    if state["version"] < 5:  # It named ic and ilu for their lack of fill.
        state = state | {"method": state.get("method", "").removesuffix("0")}
    while (version := state["version"] + 1) in _ADDED:
        state = state | _ADDED[version] | {"version": version}
    if state["version"] != VERSION:
        raise pickle.UnpicklingError(
            f"this solver was stored in format {state['version']} and this release reads format "
            f"{VERSION}; upgrade trisolve"
        )
    return state


def damaged(fault: str) -> ValueError:
    return ValueError(f"the stored data is damaged: {fault}; build it again from the matrix")


@contextmanager
def validating() -> Iterator[None]:
    """Stored arrays are validated again: a damaged file must not reach a kernel."""
    try:
        yield
    except ValueError as error:
        raise damaged(re.split("[.;] ", str(error))[0]) from None  # The cause, without its remedy.


def plain_options(options: Options) -> dict[str, Any]:
    formats = {"precision": options.precision, "storage": options.storage}
    return vars(options) | {key: None if own is None else own.name for key, own in formats.items()}


def dump_options(values: Values) -> dict[str, Any]:
    """The options as plain types."""
    return plain_options(values.options) | {"device": values.device}


def dump_triangle(triangle: Triangle) -> dict[str, Any]:
    return dump_positions(triangle.sparsity) | {"data": triangle.data, "dtype": triangle.dtype.name}


def dump_matrix(source: Source) -> dict[str, Any]:
    data, indices, indptr, dtype, *_ = source.moved(to_host)
    return {"data": data, "indices": indices, "indptr": indptr, "dtype": dtype.name}


def load_matrix(state: dict[str, Any], n: int | None = None) -> Source:
    """Call it inside ``validating()``."""
    n = len(state["indptr"]) - 1 if n is None else n
    matrix = canonical(sp.csr_array((state["data"], state["indices"], state["indptr"]), (n, n)))
    return Source(matrix.data, matrix.indices, matrix.indptr, as_dtype(state["dtype"]))


def dump_positions(sparsity: Sparsity) -> dict[str, Any]:
    return {"indptr": sparsity.indptr, "indices": sparsity.indices, "lower": sparsity.lower}


def load_positions(state: dict[str, Any]) -> Sparsity:
    ones = np.ones(len(state["indices"]), np.float32)
    return load_triangle(state | {"data": ones, "dtype": "float32"}).sparsity


def load_triangle(state: dict[str, Any], order: HostArray | None = None) -> Triangle:
    n = len(state["indptr"]) - 1
    with validating():
        matrix = sp.csr_array((state["data"], state["indices"], state["indptr"]), shape=(n, n))
        triangle = triangle_of(matrix, state["lower"], unit=False, check=True)
        if order is not None:
            permutation = Permutation.of(as_permutation(order, n, "its order"))
            triangle = replace(triangle, sparsity=triangle.sparsity.in_order(permutation))
    if working_dtype(dtype := as_dtype(state["dtype"])) != triangle.data.dtype:
        raise damaged(f"a matrix of {dtype} has values of {triangle.data.dtype}")
    return replace(triangle, dtype=dtype)
