"""Arrays and sparse matrices of PyTorch, JAX and pydata's ``sparse``, read into NumPy arrays.

None of them is imported here: whoever has such an object has imported its library.
"""

import sys
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from .._types import HostArray
from ..kernels.cpu.jit import import_late
from .capture import is_pytorch_capturing, refuse_capture

_SPARSE_CLASSES = {"jax.experimental.sparse": "JAXSparse", "sparse": "SparseArray"}
_MATRICES = "A", "L", "U", "D"  # The arguments that an operator is built from.


class RawMatrix(SimpleNamespace):
    """CSR, CSC or COO, not yet validated, under the names that SciPy gives its attributes.

    ``gpu`` is where the original lives. That has ``size`` values, of which ``data`` holds those at
    ``offsets``, or all if that is None: JAX pads a matrix with entries that lie outside it.
    """


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _sparse_library(A: Any) -> str | None:
    if is_tensor(A):
        return None if A.layout == sys.modules["torch"].strided else "torch"
    return next((module for module, name in _SPARSE_CLASSES.items() if _is(A, module, name)), None)


def is_foreign_sparse(A: object) -> bool:
    return _sparse_library(A) is not None


def is_tensor(A: object) -> bool:
    return _is(A, "torch", "Tensor")


def needs_gradient(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    dense = tensor.layout == torch.strided  # No sparse tensor has a tangent.
    return dense and torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None


def is_traced(given: object) -> bool:
    return _is(given, "jax.core", "Tracer")


def _remedy_for_gradient(name: str) -> str:
    if name not in _MATRICES:
        return f"use linsolve, solve or apply of trisolve.torch, or pass {name}.detach()"
    return (
        f"pass {name}.detach(), since a preconditioner or a LinearSolver needs none. For the "
        "gradient of a solution, use trisolve.torch.linsolve(A, b), or for a triangle "
        "trisolve.torch.solve"
    )


def _refuse_gradients(given: Any, name: str) -> None:
    if is_tensor(given) and needs_gradient(given):
        raise TypeError(
            f"{name} is a tensor that needs a gradient, which this function would drop; "
            + _remedy_for_gradient(name)
        )
    if is_traced(given):
        remedy = "use linsolve, solve or apply of trisolve.jax"
        if name in _MATRICES:
            remedy = (
                "use trisolve.jax.linsolve(A, b), or for a triangle trisolve.jax.solve; or build "
                "the solver or preconditioner outside the traced function, and pass it in as an "
                "argument"
            )
        raise TypeError(f"{name} is traced by JAX, so it has no numbers to read; {remedy}")


def refuse_stand_in(*_: object) -> NoReturn:
    raise TypeError(
        "this operator is traced or stacked by JAX, so it has only a shape, a dtype, .T and .H; "
        "use trisolve.jax.apply(M, b) on it, or give a LinearSolver to trisolve.jax.linsolve, and "
        "call its methods outside the traced function"
    )


def numpy_view(tensor: Any) -> HostArray:
    """A tensor as NumPy's array, which shares its memory if that is the host's."""
    torch = sys.modules["torch"]
    if tensor.is_cuda and is_pytorch_capturing():
        refuse_capture()
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy(force=True)
    bits = tensor.detach().resolve_neg().view(torch.int16).numpy(force=True)
    return bits.view(import_late("ml_dtypes").bfloat16)


def with_valid_indices(tensor: Any, name: str) -> Any:
    """Return a sparse tensor that PyTorch can convert: it follows indices without checking them."""
    form, shape, rises = str(tensor.layout).removeprefix("torch.sparse_"), tensor.shape, True
    if form == "coo":
        indices, stops = numpy_view(tensor._indices()).T, shape[: tensor.sparse_dim()]
    else:
        by_rows = form.endswith("r")
        starts = numpy_view(tensor.crow_indices() if by_rows else tensor.ccol_indices())
        indices = numpy_view(tensor.col_indices() if by_rows else tensor.row_indices())
        block = tensor.values().shape[starts.ndim + by_rows] if form.startswith("b") else 1
        stops, ends = shape[starts.ndim - 1 + by_rows] // block, (0, indices.shape[-1])
        rises = bool((starts[..., [0, -1]] == ends).all() and (np.diff(starts) >= 0).all())
    if not (rises and ((indices >= 0) & (indices < stops)).all()):
        raise ValueError(
            f"{name} is not a valid sparse matrix: its indices lead outside it or its values; "
            "rebuild it from its entries"
        )
    return tensor


def readable(given: Any, name: str) -> Any:
    """What ``numpy.asarray`` takes, for anything of these libraries; other objects as they are."""
    _refuse_gradients(given, name)
    if is_foreign_sparse(given):
        if is_tensor(given):
            return readable(with_valid_indices(given, name).to_dense(), name)
        return readable(given.todense(), name)
    return numpy_view(given) if is_tensor(given) else given


def _arrays(A: Any, library: str | None) -> tuple[Any, ...] | None:
    """The format, the values and two index arrays, if A lists its entries one by one."""
    if library == "torch":
        form = str(A.layout).removeprefix("torch.sparse_")
        if A.dense_dim() or form not in ("coo", "csr", "csc"):
            return None
        if form == "coo":  # The public methods refuse a tensor that is not coalesced.
            return form, A._values(), *A._indices()
        if form == "csr":
            return form, A.values(), A.crow_indices(), A.col_indices()
        return form, A.values(), A.ccol_indices(), A.row_indices()
    if getattr(A, "n_batch", 0) or getattr(A, "n_dense", 0):
        return None
    if hasattr(A, "indptr"):
        by_columns = type(A).__name__ == "CSC" or tuple(getattr(A, "compressed_axes", ())) == (1,)
        return "csc" if by_columns else "csr", A.data, A.indptr, A.indices
    if library == "sparse":
        return ("coo", A.data, *A.coords) if hasattr(A, "coords") else None
    if hasattr(A, "row"):
        return "padded", A.data, A.row, A.col
    indices = A.indices if is_traced(A.indices) else np.asarray(A.indices)
    return "padded", A.data, indices[:, 0], indices[:, 1]


def as_coo(A: Any, name: str) -> Any:
    if (library := _sparse_library(A)) == "torch":
        A = with_valid_indices(A, name)
        return A.to_dense().to_sparse_coo() if A.dense_dim() else A.to_sparse_coo()
    if library == "sparse":
        return A.asformat("coo")
    return (A.to_bcoo() if hasattr(A, "to_bcoo") else A).update_layout(n_batch=0, n_dense=0)


def _gpu_of(array: Any) -> int | None:
    if is_tensor(array):
        return array.get_device() if array.is_cuda else None
    devices = array.devices() if _is(array, "jax", "Array") else ()
    return min((d.local_hardware_id for d in devices if d.platform == "gpu"), default=None)


def raw_matrix(
    form: str, shape: tuple[int, ...], data: HostArray, first: HostArray, second: HostArray
) -> RawMatrix:
    """From its values and index arrays. The form "padded" is JAX's COO."""
    size, offsets = len(data), None
    if form == "padded":
        form, offsets = "coo", np.flatnonzero((first < shape[0]) & (second < shape[1]))
        data, first, second = data[offsets], first[offsets], second[offsets]
        offsets = offsets if offsets.max(initial=-1) >= len(offsets) else None
    keys = ("row", "col") if form == "coo" else ("indptr", "indices")
    fields = {"format": form, "shape": shape, "dtype": data.dtype, "data": data}
    fields |= dict(zip(keys, (first, second), strict=True))
    return RawMatrix(**fields, gpu=None, size=size, offsets=offsets)


def _listed(A: Any, name: str, arrays: tuple[Any, ...], data: HostArray) -> RawMatrix:
    if getattr(A, "fill_value", 0) != 0:
        raise ValueError(
            f"{name} has the fill value {A.fill_value}, so it is not sparse; pass {name}.todense()"
        )
    indices = (np.asarray(readable(array, name)) for array in arrays[2:])
    return raw_matrix(arrays[0], tuple(A.shape), data, *indices)


def listed_arrays(A: Any, name: str) -> tuple[Any, ...]:
    """The form, the values and two index arrays of a sparse matrix of two axes, in its library."""
    library = _sparse_library(A)
    arrays: Any = _arrays(A, library) or _arrays(as_coo(A, name), library)
    return arrays


def foreign_matrix(A: Any, name: str) -> RawMatrix:
    """The arrays of a sparse matrix of two axes, in any format."""
    _refuse_gradients(A, name)
    arrays = listed_arrays(A, name)
    matrix = _listed(A, name, arrays, np.asarray(readable(arrays[1], name)))
    matrix.gpu = _gpu_of(arrays[1])
    return matrix


def foreign_positions(A: Any) -> RawMatrix:
    """A's index arrays, with ``data`` that means nothing: A's own may need a gradient."""
    library = _sparse_library(A)
    if (arrays := _arrays(A, library)) is None:
        remedy = "A.asformat('coo')"
        if library == "torch":
            remedy = "A.to_dense().to_sparse_coo()" if A.dense_dim() else "A.to_sparse_coo()"
        elif library != "sparse":
            remedy = "A" + ".to_bcoo()" * hasattr(A, "to_bcoo")
            remedy += ".update_layout(n_batch=0, n_dense=0)"
        raise TypeError(
            f"A does not list its entries one by one; pass A = {remedy}, and then values in the "
            "order of that one's own"
        )
    return _listed(A, "A", arrays, np.empty(len(arrays[1]), bool))
