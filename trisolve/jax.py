"""Differentiable solves and products for JAX arrays, on the CPU and on CUDA.

An operation's owner is a parameter of the primitive, which the compiled function keeps alive. Or
that parameter is None and the first operand is an operator's key, so that one compiled function
serves every operator. That is so for an argument of a traced function, and for an eager call.
"""

from collections.abc import Sequence
from functools import partial
from operator import add
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ._backends.cpu.float_mode import FloatMode
from ._backends.cuda.runtime import find_gpu
from ._data.arrays import to_host
from ._data.formats import numeric
from ._data.vectors import as_array, as_mode, check_rows, check_values, refuse_sparse_values
from ._frameworks import rules
from ._frameworks.arguments import check_operands, check_pattern, check_shapes, unflipped
from ._frameworks.operations import Owner, result_shape, run
from ._solve.entries import Diagonal
from ._solve.keys import make_trees, owner_of
from ._solve.operator import Inverse
from ._solve.pattern import Pattern
from ._solve.trees import is_stand_in, keys_in, leaf_of
from ._types import Array, ArrayLike, Mode

__all__ = ["apply", "diagonal", "matmul", "solve"]

Arrays: TypeAlias = Sequence[jax.Array]
Operand: TypeAlias = jax.Array | ArrayLike
Holder: TypeAlias = Owner | jax.Array  # An owner, or the array that holds its key.

_HOST = 1  # DLPack's kDLCPU
_UNSPLIT = jax.sharding.PartitionSpec()
# XLA's callbacks flush subnormals. That would break promise 3, and not only for the call: a solver
# keeps what its first transposed solve has rounded.
_USUAL_MODE = FloatMode()
_primitive = Primitive("trisolve")
make_trees(Inverse)


def _whole(operand: jax.Array, varying: frozenset[Any]) -> jax.Array:
    """Not split among devices; and inside ``shard_map``, varying along these axes of the mesh.

    Without that cast, JAX would not sum the gradient of what the shards have in common.
    """
    kind = jax.typeof(operand)
    if any(kind.sharding.spec):
        operand = jax.sharding.reshard(operand, kind.sharding.update(spec=_UNSPLIT))
    lacking = tuple(sorted(varying - kind.manual_axis_type.varying))
    return jax.lax.pcast(operand, lacking, to="varying") if lacking else operand


def _call(holder: Holder, name: str, transpose: bool, *operands: jax.Array) -> jax.Array:
    owner, operands = (
        (holder, operands) if isinstance(holder, Owner) else (None, (holder, *operands))
    )
    varying = frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in operands))
    alike = (_whole(operand, varying) for operand in operands)
    return _primitive.bind(*alike, owner=owner, name=name, transpose=transpose)


def _unpacked(owner: Owner | None, operands: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The holder and the operands that ``_call`` was given."""
    return (operands[0], operands[1:]) if owner is None else (owner, operands)


def _run_on(name: str, owner: Owner | None, transpose: bool, *arrays: Array) -> None:
    """The arrays are the primitive's operands and then ``out``. A key on a GPU is waited for."""
    holder, rest = _unpacked(owner, arrays)
    if owner is None:
        holder = owner_of(*keys_in(to_host(holder)))
        check_operands(name, holder, 0, tuple(rest))
    run(name, holder, transpose, *rest)


def _run(
    name: str, owner: Owner | None, transpose: bool, context: Any, out: Any, *operands: Any
) -> None:
    """XLA orders every use of these buffers, their reuse included, on the context's stream."""
    kind, ordinal = out.__dlpack_device__()
    with _USUAL_MODE.adopted():
        if kind == _HOST:
            return _run_on(name, owner, transpose, *map(np.asarray, (*operands, out)))
        gpu = find_gpu(ordinal)
        with gpu.on_stream(context.stream):
            return _run_on(name, owner, transpose, *map(gpu.cupy.from_dlpack, (*operands, out)))


@_primitive.def_abstract_eval
def _result(*operands: Any, owner: Owner | None, name: str, transpose: bool) -> Any:
    last = operands[-1]
    shape = result_shape(name, getattr(owner, "nnz", 0), last.shape)
    return last.update(shape=shape, weak_type=False, sharding=last.sharding.update(spec=_UNSPLIT))


def _lowered(*operands: jax.Array, owner: Owner | None, name: str, transpose: bool) -> jax.Array:
    result = _result(*map(jax.typeof, operands), owner=owner, name=name, transpose=transpose)
    return buffer_callback(lambda *given: _run(name, owner, transpose, *given), result)(*operands)


def _jvp(
    operands: Arrays, tangents: Any, *, owner: Owner | None, name: str, transpose: bool
) -> Arrays:
    holder, operands = _unpacked(owner, operands)
    tangents = [None if type(t) is ad.Zero else t for t in tangents[-len(operands) :]]
    result = _call(holder, name, transpose, *operands)
    kept = rules.kept(name, operands, result)
    return result, rules.tangent(partial(_call, holder), name, transpose, kept, tangents, add)


def _transpose(cotangent: Any, *given: Any, owner: Any, name: str, transpose: bool) -> Any:
    holder, operands = _unpacked(owner, given)
    linear = [*map(ad.is_undefined_primal, operands)]
    has_ones = name == "product" and owner._entries.unit_diagonal
    if sum(linear) > 1 or (linear[0] and (name == "solve" or has_ones)):
        raise TypeError(
            "a solve is not linear in its values, nor is a product with a unit diagonal; "
            "use jax.vjp, not linear_transpose"
        )
    if type(cotangent) is ad.Zero:
        return [None] * len(given)
    found = rules.cotangents(partial(_call, holder), name, transpose, operands, cotangent, linear)
    return [None, *found] if owner is None else found


def _mapped(
    operands: Arrays, axes: Sequence[int | None], *, owner: Owner | None, name: str, transpose: bool
) -> tuple[jax.Array, int]:
    if owner is None and axes[0] is not None:  # A stack of operators, which take turns.
        stacks = jax.vmap(lambda *both: both, tuple(axes))(*operands)
        return jax.lax.map(lambda own: _call(own[0], name, transpose, own[1]), stacks), 0
    holder, operands = _unpacked(owner, operands)
    call, axes = partial(_call, holder), axes[-len(operands) :]
    return rules.mapped(jnp, call, name, transpose, operands, axes), 0


_compiled = jax.jit(_lowered, static_argnames=("owner", "name", "transpose"))


@_primitive.def_impl
def _eager(*operands: jax.Array, owner: Owner | None, **parameters: Any) -> jax.Array:
    if not isinstance(owner, Inverse):
        return _compiled(*operands, owner=owner, **parameters)
    with jax.transfer_guard_host_to_device("allow"):  # The key is none of the caller's transfers.
        return _compiled(leaf_of(owner), *operands, owner=None, **parameters)


mlir.register_lowering(_primitive, mlir.lower_fun(_lowered, multiple_results=False))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _mapped


def _promoted(least: complex, *operands: jax.Array) -> list[jax.Array]:
    """In one dtype, which is real or complex if ``least`` is."""
    dtype = numeric(jnp.result_type(*operands, least), "an array")
    return [operand.astype(dtype) for operand in operands]


def _broadcast(
    holder: Holder, name: str, transpose: bool, conjugate: bool, *operands: jax.Array
) -> jax.Array:
    *first, b = operands
    b = b.conj() if conjugate else b
    x = rules.broadcast(jnp, partial(_call, holder), name, transpose, *first, b)
    return x.conj() if conjugate else x


# JAX's caches keep the static arguments of these for good, so no operator may be among them.
@partial(jax.jit, static_argnums=(0, 1))
def _solve(P: Pattern, mode: Mode, values: jax.Array, b: jax.Array) -> jax.Array:
    return _broadcast(P, "solve", *mode, *_promoted(1.0, values, b))


@partial(jax.jit, static_argnums=(0, 1))
def _matmul(P: Pattern | Diagonal, mode: Mode, values: jax.Array, x: jax.Array) -> jax.Array:
    values, x = _promoted(1.0, values, x)
    return _broadcast(P, "product", *mode, values, -x)


def _array(given: Operand, name: str) -> jax.Array:
    return given if isinstance(given, jax.Array) else jnp.asarray(as_array(given, name))


def _values(P: Pattern, values: Operand) -> jax.Array:
    refuse_sparse_values(values)
    check_pattern(P)
    check_values(values := _array(values, "values"), P.nnz)
    return values


def solve(P: Pattern, values: Operand, b: Operand, trans: str = "N") -> jax.Array:
    """`Pattern.solve` for JAX, differentiable in `values` and b, in both modes and any order.

    Parameters
    ----------
    P : Pattern
        It is no array: close over it, or make it a static argument of ``jax.jit``.
    values : Array, shape (..., nnz)
    b : Array, shape (n,) or (..., n, k)
    trans : {"N", "T", "H"}

    Returns
    -------
    x : Array
        On their device, and of JAX's promotion of their dtypes.

    Examples
    --------
    >>> P = trisolve.Pattern(scipy.sparse.csr_array([[2.0, 0.0], [1.0, 4.0]]))
    >>> print(trisolve.jax.solve(P, jnp.array([2.0, 1.0, 4.0]), jnp.array([2.0, 5.0])))
    [1. 1.]
    """
    mode, values, b = as_mode(trans), _values(P, values), _array(b, "b")
    check_shapes(values, b, "b", P._n, P.nnz)
    return _solve(P, mode, values, b)


def matmul(P: Pattern, values: Operand, x: Operand, trans: str = "N") -> jax.Array:
    """``A @ x``, the product that `solve` inverts, with its shapes, formats and derivatives.

    Duplicates add up, and a unit diagonal counts as ones.

    Parameters
    ----------
    P : Pattern
    values : Array, shape (..., nnz)
    x : Array, shape (n,) or (..., n, k)
    trans : {"N", "T", "H"}

    Returns
    -------
    y : Array
        On their device, and of JAX's promotion of their dtypes.

    Examples
    --------
    >>> P = trisolve.Pattern(scipy.sparse.csr_array([[2.0, 0.0], [1.0, 4.0]]))
    >>> print(trisolve.jax.matmul(P, jnp.array([2.0, 1.0, 4.0]), jnp.ones(2)))
    [2. 5.]
    """
    mode, values, x = as_mode(trans), _values(P, values), _array(x, "x")
    check_shapes(values, x, "x", P._n, P.nnz)
    return _matmul(P, mode, values, x)


def diagonal(P: Pattern, values: Operand) -> jax.Array:
    """The diagonal of the matrix that `solve` inverts, differentiable in `values`.

    Duplicates add up, and a unit diagonal counts as ones.

    Parameters
    ----------
    P : Pattern
    values : Array, shape (..., nnz)

    Returns
    -------
    d : Array, shape (..., n)
        On the device of `values` and of its dtype, or the default float for integers.

    Examples
    --------
    >>> P = trisolve.Pattern(scipy.sparse.csr_array([[2.0, 0.0], [1.0, 4.0]]))
    >>> print(trisolve.jax.diagonal(P, jnp.array([2.0, 1.0, 4.0])))
    [2. 4.]
    """
    values = _values(P, values)
    return _matmul(P._diagonal, as_mode("N"), values, jnp.ones(P._n, bool))


def apply(M: Inverse, b: Operand) -> jax.Array:
    """``M @ b`` for JAX, differentiable in b. ``partial(apply, M)`` is an M for JAX's own solvers.

    Parameters
    ----------
    M : solver or preconditioner, or its ``.T`` or ``.H``
        It may be an argument of a jitted function. Those of one class, shape and dtype then share
        a compilation, which keeps none of them alive.
    b : Array, shape (n,) or (..., n, k)

    Returns
    -------
    x : Array
        Of b's shape, device and format. It is complex if M is.

    Examples
    --------
    >>> print(trisolve.jax.apply(trisolve.ic0([[4, 2], [2, 5]]), jnp.array([6.0, 7.0])))
    [1. 1.]
    """
    (M, transpose, conjugate), b = unflipped(M), _array(b, "b")
    check_rows(b.shape, M._n, batched=True)
    holder = leaf_of(M) if is_stand_in(M) else M
    if is_stand_in(M) and (stack := np.shape(holder)[:-1]):
        raise ValueError(f"M is a stack of operators, of shape {stack}; go over it with jax.vmap")
    (b,) = _promoted(1j if M._is_complex else 1.0, b)
    return _broadcast(holder, "apply", transpose, conjugate, b)
