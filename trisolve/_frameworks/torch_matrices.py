"""A sparse tensor's arrays, with values that pass their gradient on to whatever it was made of.

PyTorch's own way back has two faults. From CSR or CSC to the values that it was built of, it goes
through a dense matrix. And it cuts a gradient off from its graph, unless the tensor is a leaf in
COO, so that a second derivative would lack a term.
"""

from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import _C, Tensor

from .._data.foreign import as_coo, listed_arrays, needs_gradient, with_valid_indices
from .arguments import Listing, system_size

_COMPRESSED = torch.sparse_csr, torch.sparse_csc


class _Bypass(torch.autograd.Function):
    """The values of a tensor that was built of ``origin``, which gets their gradient directly.

    It goes to the tensor instead if that alone is asked for.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, origin: Tensor) -> Tensor:
        ctx.node = torch.autograd.graph.get_gradient_edge(origin).node
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        with suppress(RuntimeError):  # It raises for a leaf whose gradient is asked for.
            if not _C._will_engine_execute_node(ctx.node):
                return gradient, None
        return None, gradient


def _refuse_second_order(gradient: Tensor | None) -> None:
    if gradient is not None and torch.is_grad_enabled():
        raise TypeError(
            "PyTorch cannot differentiate twice through this sparse tensor, and would leave out a "
            "term; pass A as (values, (rows, columns)), or do without create_graph"
        )


def _origin(A: Tensor) -> Tensor | None:
    """The values that CSR or CSC was built of, unless its own gradient is to be kept or seen."""
    if A.layout in _COMPRESSED and not (A.is_leaf or A.retains_grad or A._backward_hooks):
        with suppress(RuntimeError):  # A backward pass has freed them.
            if A.grad_fn.name() == "SparseCompressedTensorBackward0":
                return A.grad_fn._saved_values
    return None


def _differentiable(A: Tensor, plain: Tensor, transforms: int) -> tuple[Any, ...]:
    """``plain`` is A as it is outside the transforms that track it."""
    is_sound = A.layout == torch.sparse_coo and A.is_leaf and not transforms
    if A.layout in _COMPRESSED and not A.dense_dim():
        form, values, *indices = listed_arrays(A, "A")
    else:
        if A.layout != torch.sparse_coo or A.dense_dim():
            A = as_coo(A, "A")
        elif not A.is_coalesced():  # An index that is out of range could be merged with another.
            with _C._DisableFuncTorch():
                with_valid_indices(plain, "A")
        A = A.coalesce()
        form, values, indices = "coo", A.values(), [*A.indices()]
    if not is_sound and (plain.requires_grad or transforms > 1):
        values.register_hook(_refuse_second_order)
    if not transforms and (origin := _origin(A)) is not None and origin.dtype == values.dtype:
        values = _Bypass.apply(values, origin)
    return form, values, *indices


def listed_sparse(A: Tensor) -> Listing:
    n, plain, transforms = system_size(tuple(A.shape)), A, 0
    while _C._functorch.is_functorch_wrapped_tensor(plain):
        plain, transforms = _C._functorch.get_unwrapped(plain), transforms + 1
    # A transform would wrap what CSR hands out, and fail to.
    with nullcontext() if transforms else _C._DisableFuncTorch():
        is_tracked = transforms or needs_gradient(A)
        form, values, first, second = (
            _differentiable(A, plain, transforms) if is_tracked else listed_arrays(A, "A")
        )
    return form, n, values, first, second
