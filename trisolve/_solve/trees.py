"""Operators as JAX's pytrees. JAX is not imported here: whoever needs them has imported it.

An operator's one leaf is its key. All that a trace knows beside that is its class, size and dtype,
so operators that agree in those share a compilation, and no cache holds one of them. Where the leaf
is traced, the tree is a *stand-in*, which has no numbers.
"""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator

from .._data.foreign import is_traced, refuse_stand_in
from .._types import DType, HostArray
from .algebra import Operator

_WORDS = 2  # Of 32 bits, in a key: JAX may be set to have no wider integers.
_ALIGNMENT = 64
_enrolled: set[type] = set()


class Pinned(np.ndarray):
    """An array that keeps something alive, as does each view of it."""

    owner: object


class _Absent:
    """What a stand-in has in place of an operator's attributes. Any use of it is an error."""

    __getattr__ = __getitem__ = __bool__ = refuse_stand_in


@dataclass(frozen=True)
class _Outline:
    """All of an operator that a trace knows, and the names of the attributes that it does not."""

    n: int
    dtype: DType
    names: tuple[str, ...] = field(compare=False, repr=False)


def _pinned(words: HostArray, owner: object) -> HostArray:
    """A copy that keeps the owner alive, and is aligned so that XLA on the CPU uses it in place.

    So a call that is still queued holds it. On a GPU, XLA runs callbacks before the call returns.
    """
    room = Pinned(words.nbytes + _ALIGNMENT, np.uint8)
    room.owner = owner
    leaf = np.ndarray(words.shape, np.uint32, room, -room.ctypes.data % _ALIGNMENT)
    leaf[...] = words
    return leaf


def keys_in(leaf: HostArray) -> list[int]:
    """One key, or each of a stack."""
    return [low | high << 32 for low, high in leaf.reshape(-1, _WORDS).tolist()]


def is_stand_in(M: Operator) -> bool:
    return "_leaf" in vars(M)


def leaf_of(M: Any) -> Any:
    """A new array each time: one that M kept would tie it into a cycle, and delay its end."""
    return M._leaf if is_stand_in(M) else _pinned(np.array(divmod(M._numbers[0], 2**32)[::-1]), M)


def _flatten(M: Any) -> tuple[Sequence[Any], object]:
    """An operator with no key, as a transpose is, consists of other operators and of constants."""
    state = vars(M)
    if "_numbers" in state:
        return [leaf_of(M)], _Outline(M._n, M.dtype, tuple(state))
    parts = {name: item for name, item in state.items() if isinstance(item, Operator)}
    constants = tuple(item for item in state.items() if item[0] not in parts)
    return [*parts.values()], (tuple(parts), constants)


def _holds_keys(leaf: Any) -> bool:
    """JAX also builds trees of tracers, shapes, axes, tangents and mere placeholders."""
    is_array = isinstance(leaf, np.ndarray | sys.modules["jax"].Array) and not is_traced(leaf)
    return is_array and leaf.dtype == np.uint32 and leaf.shape[-1:] == (_WORDS,)


def _unflatten(kind: Any, owners: Mapping[int, Any], known: Any, children: Sequence[Any]) -> Any:
    """The operator itself wherever its key can be read, so that one that is returned lives on."""
    M = kind.__new__(kind)
    if not isinstance(known, _Outline):
        vars(M).update(known[1], **dict(zip(known[0], children, strict=True)))
        return M
    (leaf,) = children
    if _holds_keys(leaf):
        words = np.asarray(leaf)
        found = [owners.get(key) for key in keys_in(words)]
        if words.ndim == 1 and found[0] is not None:
            return found[0]
        leaf = _pinned(words, found)
    vars(M).update(dict.fromkeys(known.names, _Absent()))
    LinearOperator.__init__(M, known.dtype, (known.n, known.n))
    M._n, M._is_complex, M._leaf = known.n, known.dtype.kind == "c", leaf
    return M


def enrol(kind: type, owners: Mapping[int, Any]) -> None:
    """Register the class's base just below ``Operator``, if it has one, and all its descendants.

    ``owners`` has the living operators by their keys. Nothing happens until JAX is loaded.
    """
    register = getattr(sys.modules.get("jax.tree_util"), "register_pytree_node", None)
    if register is None or kind in _enrolled:
        return
    family = [base for base in kind.__mro__ if Operator in base.__bases__]
    for member in family:
        family += member.__subclasses__()
        with suppress(ValueError):  # It is registered already.
            register(member, _flatten, partial(_unflatten, member, owners))
    _enrolled.update([kind, *family])
