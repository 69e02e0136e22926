"""Finding the arrays that an object holds, for the byte counts in ``info``."""

import gc
from collections.abc import Iterator
from functools import partial
from types import CellType, FunctionType, MethodType

import numpy as np

from .._types import Array
from .arrays import on_device

_HOLDERS = tuple, list, dict, partial, CellType, MethodType


def arrays_in(*roots: object) -> Iterator[Array]:
    """Each array that the roots lead to, through containers, closures and trisolve's objects."""
    waiting, seen = [*roots], {}
    while waiting:
        if id(item := waiting.pop()) in seen:
            continue
        seen[id(item)] = item  # It must outlive its id, whatever other threads do.
        if isinstance(item, np.ndarray) or on_device(item):
            yield item
        elif isinstance(item, FunctionType):
            waiting += item.__closure__ or ()
        elif isinstance(item, _HOLDERS) or type(item).__module__.partition(".")[0] == "trisolve":
            waiting += gc.get_referents(item)


def device_bytes(*roots: object) -> int:
    """The memory that the roots keep alive on a GPU."""
    owners = (array.data.mem for array in arrays_in(*roots) if on_device(array))
    return sum({owner.ptr: owner.size for owner in owners}.values())


def host_bytes(*roots: object) -> int:
    """The memory that the roots keep alive in NumPy arrays. What those share counts once."""
    on_host = (array for array in arrays_in(*roots) if not on_device(array))
    owners = [array.base if isinstance(array.base, np.ndarray) else array for array in on_host]
    return sum({id(owner): owner.nbytes for owner in owners}.values())
