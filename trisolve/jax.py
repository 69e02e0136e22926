"""Differentiable solves and products for JAX arrays, on the CPU and on CUDA."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import JAXSparse
from numpy.typing import DTypeLike

from ._calls.linear_solver import LinearSolver
from ._data.foreign import is_traced, listed_arrays
from ._data.formats import FLOAT32, numeric, promote
from ._data.validation import check_shape
from ._data.vectors import as_array, as_mode, check_rows, check_values, refuse_sparse_values
from ._frameworks.arguments import (
    Listing,
    check_pattern,
    check_shapes,
    check_solver,
    check_system,
    listed_apart,
    listed_constant,
    precision_name,
    settings_for,
    system_size,
    unflipped,
)
from ._frameworks.jax_primitive import Operation, broadcast
from ._frameworks.systems import Afresh
from ._solve.entries import Diagonal
from ._solve.keys import twin_of
from ._solve.operator import Inverse
from ._solve.pattern import Pattern
from ._solve.trees import is_stand_in, leaf_of
from ._types import ArrayLike, Mode

__all__ = ["apply", "diagonal", "linsolve", "matmul", "solve"]

Operand: TypeAlias = jax.Array | ArrayLike


def _promoted(least: complex, *operands: jax.Array) -> list[jax.Array]:
    """In one dtype, which is real or complex if ``least`` is."""
    dtype = numeric(jnp.result_type(*operands, least), "an array")
    return [operand.astype(dtype) for operand in operands]


def _conjugated(
    operation: Operation,
    conjugate: bool,
    indices: Sequence[jax.Array],
    values: Sequence[jax.Array],
    *vectors: jax.Array,
) -> jax.Array:
    """The operation; with ``conjugate``, that of the conjugate matrix."""
    if not conjugate:
        return broadcast(operation, indices, *values, *vectors)
    return broadcast(operation, indices, *values, *(array.conj() for array in vectors)).conj()


def _with_values(
    P: Pattern | Diagonal, precision: str, name: str, mode: Mode, values: jax.Array, b: jax.Array
) -> jax.Array:
    """A solve or a product."""
    values, b = _promoted(1.0, values, b)
    operation = Operation(P, name, mode[0], P.nnz, precision)
    return _conjugated(operation, mode[1], (), [values], b if name == "solve" else -b)


_functions: WeakKeyDictionary[Pattern | Diagonal, Callable[..., jax.Array]] = WeakKeyDictionary()


def _compiled(P: Pattern | Diagonal) -> Callable[..., jax.Array]:
    """``_with_values`` for this pattern.

    JAX's caches hold what a function refers to for as long as that function lives. This one refers
    to a twin, so it ends with P, and takes those entries with it.
    """
    if (function := _functions.get(P)) is None:
        function = jax.jit(partial(_with_values, twin_of(P)), static_argnums=(0, 1, 2))
        _functions[P] = function
    return function


def _array(given: Operand, name: str) -> jax.Array:
    """In a copy: JAX may share a NumPy array's memory, or read it after the call has returned."""
    return given if isinstance(given, jax.Array) else jnp.asarray(as_array(given, name).copy())


def _values(P: Pattern, values: Operand) -> jax.Array:
    refuse_sparse_values(values)
    check_pattern(P)
    check_values(values := _array(values, "values"), P.nnz)
    return values


def _refuse_stack(operator: Any, name: str) -> None:
    if is_stand_in(operator) and (stack := np.shape(leaf_of(operator))[:-1]):
        raise ValueError(
            f"{name} is a stack of operators, of shape {stack}; go over it with jax.vmap"
        )


def _listed(A: Any, b: jax.Array) -> Listing:
    if isinstance(A, tuple):
        form, n, *arrays = listed_apart(A, b.shape)
        refuse_sparse_values(arrays[0])
    elif isinstance(A, JAXSparse):
        n, (form, *arrays) = system_size(A.shape), listed_arrays(A, "A")
    elif isinstance(A, jax.Array):
        check_shape(A.shape[-2:])
        n, form = A.shape[-1], "coo"
        arrays = [A.reshape(*A.shape[:-2], n * n), *jnp.indices((n, n)).reshape(2, -1)]
    else:
        form, n, *arrays = listed_constant(A)
    values, first, second = (_array(array, "A") for array in arrays)
    return form, n, values, first, second


def linsolve(
    A: Any,
    b: Operand,
    solver: LinearSolver | None = None,
    *,
    M: Any = None,
    x0: Operand | None = None,
    trans: str = "N",
    **keywords: Any,
) -> jax.Array:
    """`trisolve.linsolve` for JAX, differentiable in A's values and in b.

    Parameters
    ----------
    A : sparse matrix or Array of shape (n, n), or ``(values, (rows, columns))``
        Its index arrays may be traced. In the tuple, duplicates add up and `values` may be a batch,
        of shape (..., nnz). Another library's matrix counts as a constant.
    b : Array, shape (n,) or (..., n, k)
    solver : LinearSolver, optional
        One of A's shape, which carries the analysis and M from call to call. Each solve updates it,
        those of the derivatives too. By default a call and its derivatives share a new one. It may
        be an argument of a jitted function.
    M, **keywords
        Those of that new `LinearSolver`: `rtol`, `maxiter`, `method` and the options.
    x0 : Array, optional
        The first guess, of b's shape or x's. It has no gradient.
    trans : {"N", "T", "H"}

    Returns
    -------
    x : Array
        On their device, and of JAX's promotion of their dtypes.

    Raises
    ------
    ConvergenceError
        If it finds no right x or derivative. From compiled code it comes as a ``JaxRuntimeError``
        with the same message.

    Examples
    --------
    >>> A = jax.experimental.sparse.BCOO.fromdense(jnp.array([[4.0, 1.0], [2.0, 3.0]]))
    >>> print(trisolve.jax.linsolve(A, jnp.array([6.0, 8.0])).round(3))
    [1. 2.]
    >>> print(jax.grad(lambda b: trisolve.jax.linsolve(A, b).sum())(jnp.ones(2)).round(3))
    [0.1 0.3]
    """
    transpose, conjugate = as_mode(trans)
    settings, b = settings_for(solver is not None, M is not None, **keywords), _array(b, "b")
    form, n, values, *indices = _listed(A, b)
    x0 = None if x0 is None else jax.lax.stop_gradient(_array(x0, "x0"))
    check_system(values, b, x0, n)
    if solver is not None:
        check_solver(solver, n)
        _refuse_stack(solver, "solver")
    elif any(map(is_traced, jax.tree.leaves(M))):
        raise TypeError(
            "M is traced by JAX; close over it, or pass trisolve.LinearSolver(A, M) into the "
            "traced function as the solver"
        )
    dtype = numeric(jnp.result_type(values, b, 1.0), "an array")
    values, b = (array.astype(dtype).astype(promote(dtype, FLOAT32)) for array in (values, b))
    guess = jnp.zeros_like(b) if x0 is None else x0.astype(b.dtype)
    owner = Afresh(M, settings, keeps=False) if solver is None else solver
    operation = Operation(owner, "linsolve", transpose, values.shape[-1], form=form)
    return _conjugated(operation, conjugate, indices, [values], guess, b).astype(dtype)


def solve(
    P: Pattern, values: Operand, b: Operand, trans: str = "N", *, precision: DTypeLike | None = None
) -> jax.Array:
    """`Pattern.solve` for JAX, differentiable in `values` and b, in both modes and any order.

    Parameters
    ----------
    P : Pattern
        It is no array: close over it, or make it a static argument of ``jax.jit``.
    values : Array, shape (..., nnz)
    b : Array, shape (n,) or (..., n, k)
    trans : {"N", "T", "H"}
    precision : str or dtype, optional
        The format in which x is carried along this solve and those of its derivatives. By default
        that of the result, and float32 at least.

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
    carried = ""
    if precision is not None:
        carried = precision_name(precision, "c" in (values.dtype.kind, b.dtype.kind))
    return _compiled(P)(carried, "solve", mode, values, b)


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
    return _compiled(P)("", "product", mode, values, x)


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
    return _compiled(P._diagonal)("", "product", as_mode("N"), values, jnp.ones(P._n, bool))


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
    _refuse_stack(M, "M")
    (b,) = _promoted(1j if M._is_complex else 1.0, b)
    return _conjugated(Operation(M, "apply", transpose), conjugate, (), [], b)
