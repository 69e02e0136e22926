"""Numbers that stand for patterns and solvers in PyTorch's graphs, which cannot hold objects."""

import os
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from .._types import HostArray

_owners: WeakValueDictionary[int, Any] = WeakValueDictionary()
_key_type = int


class _Pinned(np.ndarray):
    owner: object


def new_key(owner: object) -> int:
    """A new number for the owner. It is random, so another process's graph finds no stranger."""
    key = int.from_bytes(os.urandom(7))
    _owners[key] = owner
    return _key_type(key)


def hold_keys_as(key_type: type[int]) -> None:
    """Make the ``_key`` of every owner, present and future, an instance of this class."""
    global _key_type
    _key_type = key_type
    for reference in _owners.valuerefs():
        if (owner := reference()) is not None:
            owner._key = key_type(reference.key)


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
