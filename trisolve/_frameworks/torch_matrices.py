"""A sparse tensor's arrays, with values that pass their gradient on to whatever it was made of.

PyTorch's own way back has two faults. From CSR or CSC to the values that it was built of, it goes
through a dense matrix. And it cuts a gradient off from its graph, unless the tensor is a leaf in
COO, so that a second derivative would lack a term.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import _C, Tensor

from .._data.foreign import as_coo, listed_arrays, needs_gradient, with_valid_indices
from .arguments import Listing, system_size

_COMPRESSED = torch.sparse_csr, torch.sparse_csc


class _Shortcut:
    """The gradient that goes straight to the values of which a node has built CSR or CSC.

    It also takes the usual way, so that the tensor's own gradient is whole. The node then has
    nothing to do, unless another use has added to it, in which case it passes on only that.
    """

    def __init__(self, node: Any, indices: Sequence[Tensor]) -> None:
        self._indices, self._sent = indices, dict[int, Tensor]()  # By the backward pass.
        node.register_prehook(self._before)
        node.register_hook(self._after)

    def add(self, gradient: Tensor) -> None:
        sent = self._sent.get(task := _C._current_graph_task_id())
        self._sent[task] = gradient if sent is None else sent + gradient

    def _before(self, gradients: tuple[Any]) -> tuple[None] | None:
        sent, (whole,) = self._sent.get(task := _C._current_graph_task_id()), gradients
        if sent is None or whole.layout not in _COMPRESSED:
            return None
        _, values, *indices = listed_arrays(whole, "A")
        is_on_pattern = all(map(torch.equal, indices, self._indices))
        if not (is_on_pattern and torch.allclose(values, sent, rtol=0, atol=0, equal_nan=True)):
            return None
        del self._sent[task]
        return (None,)

    def _after(self, found: tuple[Any], _: object) -> tuple[Tensor] | None:
        sent = self._sent.pop(_C._current_graph_task_id(), None)
        return None if sent is None else (found[0] - sent,)


class _BothWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, origin: Tensor, shortcut: _Shortcut) -> Tensor:
        ctx.shortcut = shortcut
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        ctx.shortcut.add(gradient)
        return gradient, gradient, None


def _with_shortcut(node: Any, values: Tensor, indices: Sequence[Tensor]) -> Tensor:
    if node is None or node.name() != "SparseCompressedTensorBackward0":
        return values
    try:
        origin = node._saved_values
    except RuntimeError:  # A backward pass has freed them, so there can be no other.
        return values
    if __name__ not in node.metadata:
        node.metadata[__name__] = _Shortcut(node, [array.detach() for array in indices])
    return _BothWays.apply(values, origin, node.metadata[__name__])


def _refuse_second_order(gradient: Tensor | None) -> None:
    if gradient is not None and torch.is_grad_enabled():
        raise TypeError(
            "PyTorch cannot differentiate twice through this sparse tensor, and would leave out a "
            "term; pass A as (values, (rows, columns)), or do without create_graph"
        )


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
    return form, _with_shortcut(A.grad_fn, values, indices), *indices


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
    # A shares them with the tensor that it was built of, and autograd would miss a change to that.
    return form, n, values.clone() if torch.is_grad_enabled() else values, first, second
