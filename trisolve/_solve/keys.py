"""Numbers that stand for patterns and solvers in PyTorch's graphs, which cannot hold objects."""

import os
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from .._types import HostArray

_owners: WeakValueDictionary[int, Any] = WeakValueDictionary()
_symbol = int


class _Pinned(np.ndarray):
    owner: object


def register(owner: Any, n: int, nnz: int = 0) -> None:
    """Give an owner the ``_numbers`` that a graph knows of it: a key, its rows and its values.

    The key is random, so a graph that another process saved finds nothing instead of a stranger.
    """
    key = int.from_bytes(os.urandom(7))
    owner._numbers = key, n, nnz
    owner._symbols = tuple(map(_symbol, owner._numbers))
    _owners[key] = owner


def use_symbols(symbol: type[int]) -> None:
    """Make the ``_symbols`` of every owner, present and future, instances of this class."""
    global _symbol
    _symbol = symbol
    for reference in _owners.valuerefs():
        if (owner := reference()) is not None:
            owner._symbols = tuple(map(symbol, owner._numbers))


def owner_of(key: int) -> Any:
    if (owner := _owners.get(key)) is None:
        raise ValueError(
            "this graph was traced with a pattern or solver that this process does not hold; "
            "trace it again here, and keep that object for as long as the graph"
        )
    return owner


def pinned(key: int) -> HostArray:
    """The key in an array that keeps its owner alive."""
    array = _Pinned(1, np.int64)
    array[0], array.owner = key, owner_of(key)
    return array
