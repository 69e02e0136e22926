"""Differentiable solves and products for PyTorch tensors, on the CPU and on CUDA."""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ._calls.linear_solver import LinearSolver
from ._data.capture import is_pytorch_capturing, refuse_capture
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
    unflipped,
)
from ._frameworks.torch_matrices import listed_sparse
from ._frameworks.torch_operators import broadcast, conjugated, keep_in_graph, numbers, solve_system
from ._solve.operator import Inverse
from ._solve.pattern import Pattern
from ._types import ArrayLike

__all__ = ["apply", "diagonal", "linsolve", "matmul", "solve"]

Operand: TypeAlias = Tensor | ArrayLike

_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.cdouble, torch.cfloat}
_precision_name = torch.compiler.assume_constant_result(lambda *given: precision_name(*given))
_settings_for = torch.compiler.assume_constant_result(
    lambda *flags, **given: settings_for(*flags, **given)
)


def _tensor(given: Operand, name: str, beside: object = None) -> Tensor:
    if isinstance(given, Tensor):
        if given.layout == torch.strided:
            return given
        keep_in_graph(given)
        return given.to_dense()
    device = beside.device if isinstance(beside, Tensor) else None
    # In a copy: PyTorch would not notice if a NumPy array changed before the backward pass.
    if torch.compiler.is_compiling():
        return torch.ops.trisolve.copy(torch.as_tensor(np.asarray(given), device=device))
    if getattr(beside, "is_cuda", False) and is_pytorch_capturing():
        refuse_capture()
    return torch.as_tensor(as_array(given, name).copy(), device=device)


def _as(dtype: torch.dtype, *tensors: Tensor) -> list[Tensor]:
    dtype = dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()
    if dtype not in _DTYPES:
        raise TypeError(f"{dtype} is not supported; convert it with .float() or .cfloat()")
    device = tensors[0].device
    if device.type not in ("cpu", "cuda", "meta") or tensors[-1].device != device:
        places = " and ".join(str(tensor.device) for tensor in tensors)
        raise ValueError(f"the tensors are on {places}; move them to the CPU or to one CUDA device")
    keep_in_graph(*tensors)
    return [tensor if tensor.dtype == dtype else tensor.to(dtype) for tensor in tensors]


def _values(values: Operand, beside: object = None) -> Tensor:
    if not (isinstance(values, Tensor) and values.layout == torch.strided):
        refuse_sparse_values(values)
    return _tensor(values, "values", beside)


def _operands_for(
    P: Pattern, values: Operand, b: Operand, name: str, trans: str
) -> tuple[bool, Tensor, Tensor]:
    """Whether to transpose; and the values and the vectors of that name, checked and promoted."""
    (transpose, conjugate), values = as_mode(trans), _values(values, b)
    b = _tensor(b, name, values)
    check_pattern(P)
    check_shapes(values, b, name, *numbers(P)[1:])
    values, b = _as(torch.promote_types(values.dtype, b.dtype), values, b)
    return transpose, conjugated(values) if conjugate else values, b


def _listed(A: Any, b: Operand) -> tuple[Listing, Tensor]:
    """A as tensors on one device, and b. What is no tensor yet goes where the other one is."""
    b = _tensor(b, "b", A[0] if isinstance(A, tuple) and A else A)
    if isinstance(A, tuple):
        form, n, values, *indices = listed_apart(A, tuple(b.shape))
    elif not isinstance(A, Tensor):
        form, n, values, *indices = listed_constant(A)
    elif A.layout != torch.strided:
        form, n, values, *indices = listed_sparse(A)
    else:
        check_shape(tuple(A.shape[-2:]))
        places = torch.arange(A.shape[-1] ** 2, device=A.device)
        form, n, values = "coo", A.shape[-1], A.flatten(-2)
        indices = [places // n, places % n]
    values = _values(values, b)
    first, second = (_tensor(array, "A", values).to(values.device) for array in indices)
    return (form, n, values, first, second), b


def _linsolve(
    A: Any, b: Any, solver: Any, M: Any, x0: Any, trans: str, keywords: dict[str, Any]
) -> Tensor:
    transpose, conjugate = as_mode(trans)
    # The compiler would make a symbol of a number that has changed.
    keywords = {k: guard_scalar(v) if type(v) in (int, float) else v for k, v in keywords.items()}
    settings = _settings_for(solver is not None, M is not None, **keywords)
    (form, n, values, *indices), b = _listed(A, b)
    x0 = None if x0 is None else _tensor(x0, "x0", b).detach()
    check_system(values, b, x0, n)
    if solver is not None:
        check_solver(solver, n, lambda own: numbers(own)[1])
    values, b = _as(torch.promote_types(values.dtype, b.dtype), values, b)
    dtype = b.dtype
    values, b = _as(torch.promote_types(dtype, torch.float32), values, b)
    guess = b.new_zeros(()).expand(b.shape) if x0 is None else _as(b.dtype, b, x0)[1]
    guess, b = (conjugated(guess), conjugated(b)) if conjugate else (guess, b)
    listing = form, n, values, indices[0], indices[1]
    x = solve_system(M if solver is None else solver, settings, listing, transpose, guess, b)
    return (conjugated(x) if conjugate else x).to(dtype)


_uncompiled = torch.compiler.disable(_linsolve)  # For sparse matrices, which no graph takes.


def linsolve(
    A: Any,
    b: Operand,
    solver: LinearSolver | None = None,
    *,
    M: Any = None,
    x0: Operand | None = None,
    trans: str = "N",
    **keywords: Any,
) -> Tensor:
    """`trisolve.linsolve` for tensors, differentiable in A's values and in b.

    Parameters
    ----------
    A : sparse or dense Tensor of shape (n, n), or ``(values, (rows, columns))``
        In the tuple, duplicates add up and `values` may be a batch, of shape (..., nnz). It is the
        fastest form, and the one for forward mode, ``vmap`` and ``torch.compile``, which PyTorch's
        sparse tensors lack. Another library's matrix counts as a constant.
    b : Tensor, shape (n,) or (..., n, k)
    solver : LinearSolver, optional
        One of A's shape, which carries the analysis and M from call to call. Each solve updates it,
        those of the derivatives too. By default a call and its derivatives share a new one.
    M, **keywords
        Those of that new `LinearSolver`: `rtol`, `maxiter`, `method` and the options.
    x0 : Tensor, optional
        The first guess, of b's shape or x's. It has no gradient.
    trans : {"N", "T", "H"}

    Returns
    -------
    x : Tensor
        On their device, and of PyTorch's promotion of their dtypes.

    Raises
    ------
    ConvergenceError
        If it finds no right x. So does the backward pass, if it finds no right gradient.

    Examples
    --------
    >>> A = torch.tensor([[4.0, 1.0], [2.0, 3.0]]).to_sparse_csr().requires_grad_()
    >>> x = trisolve.torch.linsolve(A, torch.tensor([6.0, 8.0]))
    >>> x.sum().backward()
    >>> x.detach(), A.grad.values()
    (tensor([1., 2.]), tensor([-0.1000, -0.2000, -0.3000, -0.6000]))
    """
    is_traceable = isinstance(A, tuple) or (isinstance(A, Tensor) and A.layout == torch.strided)
    return (_linsolve if is_traceable else _uncompiled)(A, b, solver, M, x0, trans, keywords)


def solve(
    P: Pattern, values: Operand, b: Operand, trans: str = "N", *, precision: DTypeLike | None = None
) -> Tensor:
    """`Pattern.solve` for tensors, differentiable in `values` and b, in both modes and any order.

    Parameters
    ----------
    P : Pattern
    values : Tensor, shape (..., nnz)
    b : Tensor, shape (n,) or (..., n, k)
    trans : {"N", "T", "H"}
    precision : str or dtype, optional
        The format in which x is carried along this solve and those of its derivatives. By default
        that of the result, and float32 at least.

    Returns
    -------
    x : Tensor
        On their device, and of PyTorch's promotion of their dtypes.

    Examples
    --------
    >>> P = trisolve.Pattern(scipy.sparse.csr_array([[2.0, 0.0], [1.0, 4.0]]))
    >>> trisolve.torch.solve(P, torch.tensor([2.0, 1.0, 4.0]), torch.tensor([2.0, 5.0]))
    tensor([1., 1.])
    """
    transpose, values, b = _operands_for(P, values, b, "b", trans)
    carried = "" if precision is None else _precision_name(precision, b.dtype.is_complex)
    return broadcast(P, values.shape[-1], "solve", transpose, values, b, precision=carried)


def matmul(P: Pattern, values: Operand, x: Operand, trans: str = "N") -> Tensor:
    """``A @ x``, the product that `solve` inverts, with its shapes, formats and derivatives.

    Duplicates add up, and a unit diagonal counts as ones.

    Parameters
    ----------
    P : Pattern
    values : Tensor, shape (..., nnz)
    x : Tensor, shape (n,) or (..., n, k)
    trans : {"N", "T", "H"}

    Returns
    -------
    y : Tensor
        On their device, and of PyTorch's promotion of their dtypes.

    Examples
    --------
    >>> P = trisolve.Pattern(scipy.sparse.csr_array([[2.0, 0.0], [1.0, 4.0]]))
    >>> trisolve.torch.matmul(P, torch.tensor([2.0, 1.0, 4.0]), torch.ones(2))
    tensor([2., 5.])
    """
    transpose, values, x = _operands_for(P, values, x, "x", trans)
    return broadcast(P, values.shape[-1], "product", transpose, values, -x)


def diagonal(P: Pattern, values: Operand) -> Tensor:
    """The diagonal of the matrix that `solve` inverts, differentiable in `values`.

    Duplicates add up, and a unit diagonal counts as ones.

    Parameters
    ----------
    P : Pattern
    values : Tensor, shape (..., nnz)

    Returns
    -------
    d : Tensor, shape (..., n)
        On the device of `values` and of its dtype, or the default float for integers.

    Examples
    --------
    >>> P = trisolve.Pattern(scipy.sparse.csr_array([[2.0, 0.0], [1.0, 4.0]]))
    >>> trisolve.torch.diagonal(P, torch.tensor([2.0, 1.0, 4.0]))
    tensor([2., 4.])
    """
    values = _values(values)
    check_pattern(P)
    _, n, nnz = numbers(P._diagonal)
    check_values(values, nnz)
    (values,) = _as(values.dtype, values)
    minus_ones = torch.full((n,), -1, dtype=values.dtype, device=values.device)
    return broadcast(P._diagonal, values.shape[-1], "product", False, values, minus_ones)


def apply(M: Inverse, b: Operand) -> Tensor:
    """``M @ b`` for a tensor, differentiable in b.

    Parameters
    ----------
    M : solver or preconditioner, or its ``.T`` or ``.H``
    b : Tensor, shape (n,) or (..., n, k)

    Returns
    -------
    x : Tensor
        Of b's shape, device and format. It is complex if M is.

    Examples
    --------
    >>> trisolve.torch.apply(trisolve.ic0([[4, 2], [2, 5]]), torch.tensor([6.0, 7.0]))
    tensor([1., 1.])
    """
    (M, transpose, conjugate), b = unflipped(M), _tensor(b, "b")
    check_rows(tuple(b.shape), numbers(M)[1], batched=True)
    (b,) = _as(b.dtype, b)
    b = b.to(torch.promote_types(b.dtype, torch.cfloat)) if M._is_complex else b
    x = broadcast(M, 0, "apply", transpose, conjugated(b) if conjugate else b)
    return conjugated(x) if conjugate else x
