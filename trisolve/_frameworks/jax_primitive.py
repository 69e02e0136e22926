"""The operations as one primitive of JAX, with its derivatives and its rule for ``vmap``.

An operation's owner is in the primitive's parameter, which the compiled function keeps alive. Or
the owner is None and the first operand is an operator's key, so that one compiled function
serves every operator. That is so for an argument of a traced function, and for an eager call.
For a general system the owner is its solver, and its two index arrays come next. A solve's
derivatives inherit its precision.
"""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._backends.cpu.float_mode import FloatMode
from .._backends.cuda.runtime import find_gpu
from .._calls.linear_solver import LinearSolver
from .._data.arrays import to_host
from .._solve.keys import make_trees, owner_of
from .._solve.operator import Inverse
from .._solve.trees import is_stand_in, keys_in, leaf_of
from .._types import Array
from . import rules
from .arguments import (
    check_operands,
)
from .operations import result_shape, run
from .systems import Afresh, Solver, System

Arrays: TypeAlias = Sequence[jax.Array]

_HOST = 1  # DLPack's kDLCPU
_UNSPLIT = jax.sharding.PartitionSpec()
# XLA's callbacks flush subnormals. That would break promise 3, and not only for the call: a solver
# keeps what its first transposed solve has rounded.
_USUAL_MODE = FloatMode()
_primitive = Primitive("trisolve")
make_trees(Inverse)
make_trees(LinearSolver)
_failures: WeakKeyDictionary[Solver, Exception] = WeakKeyDictionary()  # The latest of each.


@dataclass(frozen=True)
class Operation:
    """The primitive's one parameter, and XLA's callback.

    JAX's cache of shapes holds a callable parameter weakly, and would keep any other alive.
    """

    owner: Any
    name: str
    transpose: bool
    nnz: int = 0
    precision: str = ""
    form: str = ""  # That of a general system's index arrays.

    def __call__(self, context: Any, out: Any, *operands: Any) -> None:
        _run(self, context, out, *operands)

    def unpacked(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The key and the index arrays, as far as it has them; and the operands of the rules."""
        count = (self.owner is None) + 2 * bool(self.form)
        return operands[:count], operands[count:]


def _whole(operand: jax.Array, varying: frozenset[Any]) -> jax.Array:
    """Not split among devices; and inside ``shard_map``, varying along these axes of the mesh.

    Without that cast, JAX would not sum the gradient of what the shards have in common.
    """
    kind = jax.typeof(operand)
    if any(kind.sharding.spec):
        operand = jax.sharding.reshard(operand, kind.sharding.update(spec=_UNSPLIT))
    lacking = tuple(sorted(varying - kind.manual_axis_type.varying))
    return jax.lax.pcast(operand, lacking, to="varying") if lacking else operand


def _call(
    first: Operation, held: Arrays, name: str, transpose: bool, *operands: jax.Array
) -> jax.Array:
    """Another operation of the same owner."""
    operands = *held, *operands
    varying = frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in operands))
    alike = (_whole(operand, varying) for operand in operands)
    return _primitive.bind(*alike, operation=replace(first, name=name, transpose=transpose))


def broadcast(operation: Operation, indices: Arrays, *operands: jax.Array) -> jax.Array:
    """The operation, on operands whose batches broadcast. Its owner may be a stand-in."""
    if is_stand_in(owner := operation.owner):
        operation, indices = replace(operation, owner=None), (leaf_of(owner), *indices)
    call = partial(_call, operation, indices)
    return rules.broadcast(jnp, call, operation.name, operation.transpose, *operands)


def _run_on(operation: Operation, *arrays: Array) -> None:
    """The arrays are the primitive's operands and then ``out``. A key on a GPU is waited for."""
    (held, rest), owner = operation.unpacked(arrays), operation.owner
    owner = owner_of(*keys_in(to_host(held[0]))) if owner is None else owner
    if not operation.form:
        if operation.owner is None:
            check_operands(operation.name, owner, operation.nnz, tuple(rest[:-1]))
        return run(operation.name, owner, operation.precision, operation.transpose, *rest)
    try:
        n = rest[-2].shape[-2:][0]
        system = System(owner, operation.form, n, operation.nnz, *held[-2:])
        run(operation.name, system, "", operation.transpose, *rest)
    except Exception as error:
        with suppress(Exception):  # In a copy, without the frames that look into XLA's buffers.
            _failures[owner] = copy(error)
        raise


def _run(operation: Operation, context: Any, out: Any, *operands: Any) -> None:
    """XLA orders every use of these buffers, their reuse included, on the context's stream."""
    kind, ordinal = out.__dlpack_device__()
    with _USUAL_MODE.adopted():
        if kind == _HOST:
            return _run_on(operation, *map(np.asarray, (*operands, out)))
        gpu = find_gpu(ordinal)
        with gpu.on_stream(context.stream):
            return _run_on(operation, *map(gpu.cupy.from_dlpack, (*operands, out)))


@_primitive.def_abstract_eval
def _result(*operands: Any, operation: Operation) -> Any:
    last = operands[-1]
    shape = result_shape(operation.name, operation.nnz, last.shape)
    return last.update(shape=shape, weak_type=False, sharding=last.sharding.update(spec=_UNSPLIT))


def _lowered(*operands: jax.Array, operation: Operation) -> jax.Array:
    result = _result(*map(jax.typeof, operands), operation=operation)
    return buffer_callback(operation, result)(*operands)


def _after(x: jax.Array, call: rules.Call, name: str, transpose: bool, *operands: Any) -> jax.Array:
    """``call``, with a solve and its transpose made to wait for x, so that they find its M.

    XLA orders calls by their data alone. x has no NaN, but XLA cannot know that. A jitted function
    of ``jax.numpy`` would leave an entry in JAX's caches for each eager call.
    """
    if name != "solve":
        return call(name, transpose, *operands)
    (values, b), gate = operands, jax.lax.eq(x, x)
    zeros = jax.lax.full_like(x, 0)
    return jax.lax.select(
        gate, call(name, transpose, values, jax.lax.select(gate, b, zeros)), zeros
    )


def _jvp(operands: Arrays, tangents: Any, *, operation: Operation) -> Arrays:
    held, operands = operation.unpacked(operands)
    tangents = [None if type(t) is ad.Zero else t for t in tangents[-len(operands) :]]
    if isinstance(owner := operation.owner, Afresh) and not owner.keeps:
        operation = replace(operation, owner=Afresh(owner.M, owner.settings))
    call, name = partial(_call, operation, held), operation.name
    result = call(name, operation.transpose, *operands)
    kept = rules.kept(name, operands, result)
    call = partial(_after, result, call) if name == "linsolve" else call
    return result, rules.tangent(call, name, operation.transpose, kept, tangents, add)


def _transpose(cotangent: Any, *given: Any, operation: Operation) -> Any:
    (held, operands), name = operation.unpacked(given), operation.name
    linear = [*map(ad.is_undefined_primal, operands)]
    has_ones = name == "product" and operation.owner._entries.unit_diagonal
    if sum(linear) > 1 or (linear[0] and (name in ("solve", "linsolve") or has_ones)):
        raise TypeError(
            "a solve is not linear in its values, nor is a product with a unit diagonal; "
            "use jax.vjp, not linear_transpose"
        )
    if type(cotangent) is ad.Zero:
        return [None] * len(given)
    call = partial(_call, operation, held)
    found = rules.cotangents(call, name, operation.transpose, operands, cotangent, linear)
    return [None] * len(held) + found


def _mapped(
    given: Arrays, axes: Sequence[int | None], *, operation: Operation
) -> tuple[jax.Array, int]:
    (held, operands), (of_held, of_operands) = map(operation.unpacked, (given, axes))
    which = operation.name, operation.transpose
    if any(axis is not None for axis in of_held):  # Operators or patterns, which take turns.
        stacks = jax.vmap(lambda *arrays: operation.unpacked(arrays), tuple(axes))(*given)
        return jax.lax.map(lambda own: _call(operation, own[0], *which, *own[1]), stacks), 0
    return rules.mapped(jnp, partial(_call, operation, held), *which, operands, of_operands), 0


_by_key = jax.jit(_lowered, static_argnames="operation")


def _keyed(operation: Operation, operands: Arrays) -> jax.Array:
    if (owner := operation.owner) is None:
        return _by_key(*operands, operation=operation)
    with jax.transfer_guard_host_to_device("allow"):  # The key is none of the caller's transfers.
        return _by_key(leaf_of(owner), *operands, operation=replace(operation, owner=None))


@_primitive.def_impl
def _eager(*operands: jax.Array, operation: Operation) -> jax.Array:
    """A general system is waited for, to raise its own error in place of XLA's account of it."""
    if not operation.form or operation.owner is None:
        return _keyed(operation, operands)
    _failures.pop(operation.owner, None)
    try:
        return _keyed(operation, operands).block_until_ready()
    except (jax.errors.JaxRuntimeError, ValueError):
        if (failure := _failures.pop(operation.owner, None)) is None:
            raise
    raise failure


mlir.register_lowering(_primitive, mlir.lower_fun(_lowered, multiple_results=False))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _mapped
