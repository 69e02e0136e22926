"""The operations as PyTorch's operators, with their derivatives and their rule for ``vmap``.

Each operation is called as (name, owner, nnz, precision, transpose, *operands). The owner is the
pattern, solver or system, or in a graph a tensor that stands for it and keeps it alive until the
backward pass. A solve's derivatives inherit its precision.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import _C, Tensor
from torch.fx.experimental.sym_node import DynamicInt

from .._backends.cuda.runtime import Gpu, find_gpu
from .._data.capture import is_pytorch_capturing
from .._data.foreign import needs_gradient, numpy_view
from .._data.formats import as_dtype
from .._solve.keys import owner_of, pinned, use_symbols
from .._types import DeviceArray
from . import rules
from .arguments import (
    Listing,
    check_operands,
)
from .operations import OPERATIONS, Owner, result_shape, run
from .systems import Afresh, Solver, System

Holder: TypeAlias = Owner | Tensor  # An owner, or in a graph the tensor that stands for it.

_KEYS = "CPU CUDA AutogradCPU AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
_USUAL = reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)) for key in _KEYS.split()))
_XP = SimpleNamespace(broadcast_shapes=torch.broadcast_shapes, broadcast_to=torch.broadcast_to)
_XP.moveaxis = torch.movedim  # Its alias, torch.moveaxis, fails inside vmap.
_OPERANDS = slice(5, None)  # Among an operation's arguments.
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
# The allocator cudaMallocAsync says this of a tensor's own stream, which a tensor does not tell.
warnings.filterwarnings("ignore", "Called record_stream on tensor whose original", module=__name__)


class _Symbol(DynamicInt):
    """An int that ``torch.compile`` leaves out of the graph, even in a module or a global."""

    __repr__ = int.__repr__


use_symbols(_Symbol)


def _empty(name: str, owner: Holder, nnz: int, *rest: Any) -> Tensor:
    return rest[-1].new_empty(result_shape(name, nnz, rest[-1].shape))


def _borrowed(gpu: Gpu, tensor: Tensor) -> DeviceArray:
    strides = [step * tensor.itemsize for step in tensor.stride()]
    layout = tuple(tensor.shape), as_dtype(tensor.dtype), strides
    return gpu.borrowed(tensor.untyped_storage(), tensor.data_ptr(), *layout)


def _compiler_records_graphs(ordinal: int) -> bool:
    """Whether ``mode="reduce-overhead"`` manages memory on this GPU, for this thread."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    if trees is None or not _C._is_key_in_tls("tree_manager_containers"):
        return False
    return trees.get_manager(ordinal, create_if_none_exists=False) is not None


def _record_stream(ordinal: int, stream: torch.cuda.Stream, operands: tuple[Tensor, ...]) -> None:
    """Tell PyTorch not to give out the operands' memory again until this stream is done with it."""
    if _compiler_records_graphs(ordinal):
        return  # It cannot take a checkpoint of its pool while a block waits for a stream.
    for tensor in operands:
        try:
            tensor.record_stream(stream)
        except RuntimeError as error:  # cudaMallocAsync fails on another library's memory.
            if "ptr not found" not in str(error):
                raise


def keep_in_graph(*tensors: Tensor) -> None:
    """For tensors of which an operation may see only a copy, which a replay makes again."""
    if tensors[0].is_cuda and not torch.compiler.is_compiling() and is_pytorch_capturing():
        gpu = find_gpu(tensors[0].get_device())
        stream = torch.cuda.current_stream(tensors[0].device)
        with gpu.on_stream(stream.cuda_stream), gpu.active(tuple(t.detach() for t in tensors)):
            pass


def _on_arrays(function: Callable[..., Any], operands: tuple[Tensor, ...], *out: Tensor) -> Any:
    """Call it with NumPy's or CuPy's views of the tensors, and on PyTorch's stream."""
    if not (last := operands[-1]).is_cuda:
        return function(*map(numpy_view, (*operands, *out)))
    gpu, stream = find_gpu(last.get_device()), torch.cuda.current_stream(last.device)
    _record_stream(gpu.ordinal, stream, operands)
    with gpu.on_stream(stream.cuda_stream):
        return function(*(_borrowed(gpu, tensor) for tensor in (*operands, *out)))


def _run(
    name: str, owner: Holder, nnz: int, precision: str, transpose: bool, *operands: Tensor
) -> Tensor:
    if isinstance(owner, Tensor):
        check_operands(name, owner := owner_of(owner.item()), nnz, operands)
    out = _empty(name, owner, nnz, *operands)
    _on_arrays(partial(run, name, owner, precision, transpose), operands, out)
    return out


def _system(solver: Solver, form: str, n: int, nnz: int, *indices: Tensor) -> System:
    return _on_arrays(partial(System, solver, form, n, nnz), indices)


def _pinned_system(key: int, settings: str, *listing: Any) -> Tensor:
    """The key is that of a solver, or of an M, or zero for neither."""
    given: Any = owner_of(key) if key else None
    system = _system(Afresh(given, settings) if settings else given, *listing)
    return torch.from_numpy(pinned(numbers(system)[0]))


def _is_usual(operands: tuple[Tensor, ...]) -> bool:
    """Whether these are plain tensors, and no mode or transform needs to see the operator."""
    keys = _C._dispatch_tls_local_include_set().raw_repr()
    for tensor in operands:
        keys |= _C._dispatch_keys(tensor).raw_repr()
    return not keys & ~_USUAL.raw_repr()


def _is_exporting() -> bool:
    """Up to PyTorch 2.11, ``is_exporting()`` is true under ``torch.compile`` too."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def numbers(owner: Any) -> tuple[int, int, int]:
    """An owner's key, rows and values: symbols for ``torch.compile``, and constants for export."""
    is_symbolic = torch.compiler.is_dynamo_compiling() and not _is_exporting()
    return owner._symbols if is_symbolic else owner._numbers


def _dispatched(name: str, owner: Holder, *rest: Any) -> Tensor:
    owner = owner if isinstance(owner, Tensor) else torch.ops.trisolve.pin(numbers(owner)[0])
    return getattr(torch.ops.trisolve, name).default(owner, *rest)


def _call(
    owner: Holder, nnz: int, precision: str, name: str, transpose: bool, *operands: Tensor
) -> Tensor:
    if _is_usual(operands):  # The dispatcher would cost several times as much as a small solve.
        call = _record if any(map(needs_gradient, operands)) else _run
    else:  # torch.func must meet the Function first, and every other mode the operator.
        call = _Operation.apply if _C._are_functorch_transforms_active() else _dispatched
    return call(name, owner, nnz, precision, transpose, *operands)


def conjugated(tensor: Any) -> Any:
    """Under vmap, ``conj_physical`` would be a loop. None stays None."""
    return tensor.conj().resolve_conj() if tensor is not None and tensor.is_complex() else tensor


class _Sum(torch.autograd.Function):
    """Inside ``jvp``, a plain + would hide its operands' tangents from an outer ``jvp``."""

    generate_vmap_rule = True
    forward = staticmethod(lambda first, second: first + second)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: (gradient, gradient))
    jvp = staticmethod(lambda ctx, first, second: _Sum.apply(first, second))


class _Operation(torch.autograd.Function):
    """An operation's derivatives. ``register_autograd`` silently gives zeros in forward mode."""

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        if _is_usual(arguments[_OPERANDS]):
            return _run(*arguments)
        with _C._AutoDispatchBelowAutograd():
            return _dispatched(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        name, owner, nnz, precision, transpose, *operands = inputs
        ctx.operation = partial(_call, owner, nnz, precision), name, transpose
        ctx.save_for_backward(*(kept := rules.kept(name, operands, output)))
        ctx.save_for_forward(*kept)
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        call, name, transpose = ctx.operation
        changes = tangents[_OPERANDS]
        return rules.tangent(call, name, transpose, ctx.saved_tensors, changes, _Sum.apply)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        """PyTorch's gradient is the conjugate of the cotangent for the conjugate."""
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        keep_in_graph(gradient)
        given: Any = (
            *ctx.operation,
            ctx.saved_tensors,
            conjugated(gradient),
            ctx.needs_input_grad[_OPERANDS],
        )
        return *(None,) * _OPERANDS.start, *map(conjugated, rules.cotangents(*given))

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> tuple[Any, int]:
        name, owner, nnz, precision, transpose, *operands = arguments
        call = partial(_call, owner, nnz, precision)
        return rules.mapped(_XP, call, name, transpose, operands, axes[_OPERANDS]), 0


_record = super(torch.autograd.Function, _Operation).apply  # Without the part for torch.func.
_library = torch.library.Library("trisolve", "DEF")


def _define(
    name: str, parameters: str, real: Callable[..., Tensor], fake: Callable[..., Tensor]
) -> None:
    _library.define(f"{name}({parameters}) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"trisolve::{name}", fake, lib=_library)


_fake_pin = partial(torch.empty, 1, dtype=torch.int64, device="cpu")
_define("pin", "SymInt key", lambda key: torch.from_numpy(pinned(key)), lambda key: _fake_pin())
# A compiler would drop a plain clone, and keep the user's array for the backward pass.
_define("copy", "Tensor array", torch.clone, torch.empty_like)
_define(
    "system",
    "SymInt key, str settings, str form, SymInt n, SymInt nnz, Tensor first, Tensor second",
    _pinned_system,
    lambda *_: _fake_pin(),
)
# Else ``linearize`` would fold it into a copy of its result, which keeps nothing alive.
torch.fx.node.has_side_effect(torch.ops.trisolve.system.default)


@torch.library.register_vmap("trisolve::system", lib=_library)
def _refuse_mapped_positions(*_: Any) -> None:
    raise ValueError("vmap is over A's positions; map the values alone, or loop over the matrices")


for _name in OPERATIONS:
    _operands = {"apply": "", "linsolve": "Tensor first, Tensor guess, "}.get(
        _name, "Tensor first, "
    )
    _operands += "Tensor last"
    _parameters = f"Tensor owner, SymInt nnz, str precision, bool transpose, {_operands}"
    _define(_name, _parameters, partial(_run, _name), partial(_empty, _name))
    _library.impl(_name, partial(_Operation.apply, _name), "Autograd")


@torch.compiler.allow_in_graph  # Dynamo refuses a Function that has a jvp; later stages do not.
def _in_graph(key: int, nnz: int, precision: str, *rest: Any) -> Tensor:
    return rules.broadcast(_XP, partial(_call, torch.ops.trisolve.pin(key), nnz, precision), *rest)


def broadcast(owner: Owner, nnz: int, *rest: Any, precision: str = "") -> Tensor:
    if torch.compiler.is_compiling():
        return _in_graph(numbers(owner)[0], nnz, precision, *rest)
    return rules.broadcast(_XP, partial(_call, owner, nnz, precision), *rest)


@torch.compiler.allow_in_graph
def _system_in_graph(
    key: int, settings: str, form: str, n: int, first: Tensor, second: Tensor, *rest: Any
) -> Tensor:
    nnz = rest[-3].shape[-1]
    holder = torch.ops.trisolve.system(key, settings, form, n, nnz, first, second)
    return rules.broadcast(_XP, partial(_call, holder, nnz, ""), "linsolve", *rest)


def solve_system(
    given: Any, settings: str, listing: Listing, transpose: bool, guess: Tensor, b: Tensor
) -> Tensor:
    """With settings, ``given`` is M or None for a new solver; without, it is the solver."""
    form, n, values, *indices = listing
    nnz, rest = values.shape[-1], (transpose, values, guess, b)
    if not torch.compiler.is_compiling() and _is_usual(tuple(indices)):
        solver = Afresh(given, settings) if settings else given
        return broadcast(_system(solver, form, n, nnz, *indices), nnz, "linsolve", *rest)
    if not (given is None or hasattr(given, "_numbers")):
        raise TypeError(
            f"M is a {type(given).__name__}, which a transform or a graph cannot hold; pass "
            "solver=trisolve.LinearSolver(A, M), made outside"
        )
    key = 0 if given is None else numbers(given)[0]
    return _system_in_graph(key, settings, form, n, indices[0], indices[1], *rest)
