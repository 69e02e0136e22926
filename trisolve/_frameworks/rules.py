"""How the six operations differentiate and map, in terms of each other.

``call(name, transpose, *operands)`` is the framework's own way to run one, so whatever is built
here can be differentiated and mapped again. ``xp`` has its array functions, by NumPy's names. None
stands for a tangent that is zero. Nothing is conjugated: that is each framework's convention.

The operands of ``linsolve`` are the values, a first guess and b. Its derivatives are those of
``solve``, and the guess has none.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

Call = Callable[..., Any]


def kept(name: str, operands: Sequence[Any], result: Any) -> Sequence[Any]:
    """What the derivatives need. That is never the b of a solve or of ``apply``."""
    if name in ("solve", "linsolve"):
        return operands[0], result
    return (None,) if name == "apply" else operands


def tangent(
    call: Call, name: str, transpose: bool, kept: Sequence[Any], tangents: Sequence[Any], add: Call
) -> Any:
    """The change of the result. A solve has dx = A^-1 (db - dA x); the others are linear.

    So is a product, but for the ones of a unit diagonal, which dA lacks.
    """
    if name == "linsolve":
        return tangent(call, "solve", transpose, kept, tangents[::2], add)
    if name in ("solve", "product"):
        change, last = tangents
        if name == "product" and last is not None:
            last = call(name, transpose, kept[0], last)
        terms = [last, None if change is None else call("multiply", transpose, change, kept[1])]
    else:
        terms = [
            None if change is None else call(name, transpose, *kept[:at], change, *kept[at + 1 :])
            for at, change in enumerate(tangents)
        ]
    total = reduce(add, (term for term in terms if term is not None))
    return call(name, transpose, kept[0], total) if name == "solve" else total


def cotangents(
    call: Call, name: str, transpose: bool, kept: Sequence[Any], given: Any, needed: Sequence[bool]
) -> list[Any]:
    """The cotangents of the operands that need one, from the result's: ``tangent``, transposed."""
    if name == "linsolve":
        values, b = cotangents(call, "solve", transpose, kept, given, needed[::2])
        return [values, None, b]
    if name == "apply":
        return [call(name, not transpose, given)]
    if name == "sample":
        return [
            call("multiply", transpose, given, kept[1]) if needed[0] else None,
            call("multiply", not transpose, given, kept[0]) if needed[1] else None,
        ]
    last = call(name, not transpose, kept[0], given) if needed[1] or name == "solve" else None
    left = last if name == "solve" else given
    return [
        call("sample", transpose, left, kept[1]) if needed[0] else None,
        last if needed[1] else None,
    ]


def _apart(name: str, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The values, if the operation has any, and its vectors."""
    return ((), operands) if name in ("apply", "sample") else (operands[:1], operands[1:])


def broadcast(xp: Any, call: Call, name: str, transpose: bool, *operands: Any) -> Any:
    """The operation on operands whose batches broadcast.

    Axes along which the matrix stays the same become columns. So it is read once, and the gradient
    of its values is summed as it is formed.
    """
    values, vectors = _apart(name, operands)
    first, last = vectors[0], vectors[-1]
    own = values[0].shape[:-1] if values else first.shape[:-2] if name == "sample" else ()
    if own == last.shape[:-2] and first.shape == last.shape:
        return call(name, transpose, *operands)
    if last.ndim == 1:
        return _as_columns(xp, call, name, transpose, operands)
    batch = tuple(xp.broadcast_shapes(own, first.shape[:-2], last.shape[:-2]))
    vectors = [xp.broadcast_to(array, (*batch, *last.shape[-2:])) for array in vectors]
    if name == "sample":
        return call(name, transpose, *vectors)
    own = (1,) * (len(batch) - len(own)) + tuple(own)
    shared = tuple(axis for axis, size in enumerate(own) if size == 1)
    kept = len(batch) - len(shared)
    behind = tuple(range(kept + 1, len(batch) + 1))
    moved = [xp.moveaxis(array, shared, behind) for array in vectors]
    shape = moved[0].shape
    columns = [array.reshape(*shape[: kept + 1], math.prod(shape[kept + 1 :])) for array in moved]
    values = [array.reshape(*shape[:kept], array.shape[-1]) for array in values]
    return xp.moveaxis(call(name, transpose, *values, *columns).reshape(shape), behind, shared)


def _as_columns(xp: Any, call: Call, name: str, transpose: bool, operands: Sequence[Any]) -> Any:
    """``broadcast``, for vectors that have no axis for columns."""
    values, vectors = _apart(name, operands)
    result = broadcast(xp, call, name, transpose, *values, *(array[..., None] for array in vectors))
    return result if name == "sample" else result.squeeze(-1)


def mapped(
    xp: Any, call: Call, name: str, transpose: bool, operands: Sequence[Any], axes: Sequence[Any]
) -> Any:
    """The results along axis 0, for operands that are mapped along ``axes`` or, for None, not."""
    moved = [
        operand if axis is None else xp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    if operands[-1].ndim - (axes[-1] is not None) > 1:
        return broadcast(xp, call, name, transpose, *moved)
    return _as_columns(xp, call, name, transpose, moved)
