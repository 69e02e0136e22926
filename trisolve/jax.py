"""Differentiable solves for JAX arrays, on the CPU and on CUDA."""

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
from ._data.formats import numeric
from ._data.vectors import as_array, as_mode, check_rows, refuse_sparse_values
from ._frameworks import rules
from ._frameworks.arguments import check_pattern, check_shapes, unflipped
from ._frameworks.operations import Owner, result_shape, run
from ._solve.operator import Inverse
from ._solve.pattern import Pattern
from ._types import ArrayLike

__all__ = ["apply", "solve"]

Arrays: TypeAlias = Sequence[jax.Array]
Operand: TypeAlias = jax.Array | ArrayLike

_HOST = 1  # DLPack's kDLCPU
_UNSPLIT = jax.sharding.PartitionSpec()
# XLA's callbacks flush subnormals. That would break promise 3, and not only for the call: a solver
# keeps what its first transposed solve has rounded.
_USUAL_MODE = FloatMode()
_primitive = Primitive("trisolve")


def _whole(operand: jax.Array, varying: frozenset[Any]) -> jax.Array:
    """Not split among devices; and inside ``shard_map``, varying along these axes of the mesh.

    Without that cast, JAX would not sum the gradient of what the shards have in common.
    """
    kind = jax.typeof(operand)
    if any(kind.sharding.spec):
        operand = jax.sharding.reshard(operand, kind.sharding.update(spec=_UNSPLIT))
    lacking = tuple(sorted(varying - kind.manual_axis_type.varying))
    return jax.lax.pcast(operand, lacking, to="varying") if lacking else operand


def _call(owner: Owner, name: str, transpose: bool, *operands: jax.Array) -> jax.Array:
    varying = frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in operands))
    alike = (_whole(operand, varying) for operand in operands)
    return _primitive.bind(*alike, owner=owner, name=name, transpose=transpose)


def _run(name: str, owner: Owner, transpose: bool, context: Any, out: Any, *operands: Any) -> None:
    """XLA orders every use of these buffers, their reuse included, on the context's stream."""
    kind, ordinal = out.__dlpack_device__()
    with _USUAL_MODE.adopted():
        if kind == _HOST:
            return run(name, owner, transpose, *map(np.asarray, (*operands, out)))
        gpu = find_gpu(ordinal)
        with gpu.on_stream(context.stream):
            return run(name, owner, transpose, *map(gpu.cupy.from_dlpack, (*operands, out)))


@_primitive.def_abstract_eval
def _result(*operands: Any, owner: Owner, name: str, transpose: bool) -> Any:
    last = operands[-1]
    shape = result_shape(name, getattr(owner, "nnz", 0), last.shape)
    return last.update(shape=shape, weak_type=False, sharding=last.sharding.update(spec=_UNSPLIT))


def _lowered(*operands: jax.Array, owner: Owner, name: str, transpose: bool) -> jax.Array:
    result = _result(*map(jax.typeof, operands), owner=owner, name=name, transpose=transpose)
    return buffer_callback(partial(_run, name, owner, transpose), result)(*operands)


def _jvp(operands: Arrays, tangents: Any, *, owner: Owner, name: str, transpose: bool) -> Arrays:
    call, tangents = partial(_call, owner), [None if type(t) is ad.Zero else t for t in tangents]
    result = call(name, transpose, *operands)
    kept = rules.kept(name, operands, result)
    return result, rules.tangent(call, name, transpose, kept, tangents, add)


def _transpose(cotangent: Any, *operands: Any, owner: Owner, name: str, transpose: bool) -> Any:
    linear = [*map(ad.is_undefined_primal, operands)]
    if sum(linear) > 1 or (name == "solve" and linear[0]):
        raise TypeError("a solve is not linear in its values; use jax.vjp, not linear_transpose")
    if type(cotangent) is ad.Zero:
        return [None] * len(operands)
    return rules.cotangents(partial(_call, owner), name, transpose, operands, cotangent, linear)


def _mapped(
    operands: Arrays, axes: Sequence[int | None], *, owner: Owner, name: str, transpose: bool
) -> tuple[jax.Array, int]:
    return rules.mapped(jnp, partial(_call, owner), name, transpose, operands, axes), 0


@partial(jax.jit, static_argnames=("owner", "name", "transpose"))
def _compiled(*operands: jax.Array, **parameters: Any) -> jax.Array:
    return _lowered(*operands, **parameters)


_primitive.def_impl(_compiled)
mlir.register_lowering(_primitive, mlir.lower_fun(_lowered, multiple_results=False))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _mapped


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _broadcast(
    owner: Owner, name: str, transpose: bool, conjugate: bool, *operands: jax.Array
) -> jax.Array:
    dtype = jnp.result_type(
        *operands, 1j if isinstance(owner, Inverse) and owner._is_complex else 1.0
    )
    *first, b = (operand.astype(numeric(dtype, "an array")) for operand in operands)
    b = b.conj() if conjugate else b
    x = rules.broadcast(jnp, partial(_call, owner), name, transpose, *first, b)
    return x.conj() if conjugate else x


def _array(given: Operand, name: str) -> jax.Array:
    return given if isinstance(given, jax.Array) else jnp.asarray(as_array(given, name))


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
    mode = as_mode(trans)
    refuse_sparse_values(values)
    values, b = _array(values, "values"), _array(b, "b")
    check_pattern(P)
    check_shapes(values, b, P._n, P.nnz)
    return _broadcast(P, "solve", *mode, values, b)


def apply(M: Inverse, b: Operand) -> jax.Array:
    """``M @ b`` for JAX, differentiable in b. ``partial(apply, M)`` is an M for JAX's own solvers.

    Parameters
    ----------
    M : solver or preconditioner, or its ``.T`` or ``.H``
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
    return _broadcast(M, "apply", transpose, conjugate, b)
