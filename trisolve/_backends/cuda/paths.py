"""The launches of ``paths.cu``."""

import numpy as np

from ..._data.sparsity import Sparsity
from ..._types import DeviceArray
from .runtime import gpu_of
from .source import KernelSpec

_SPEC = KernelSpec("paths")


def trace(
    sparsity: Sparsity, strides: list[int], coordinates: DeviceArray, ticket: DeviceArray
) -> None:
    """Write three coordinates, one after the other. They and the ticket are all ones before."""
    n = sparsity.n
    triangle = sparsity.indptr, sparsity.indices, n, int(sparsity.lower)
    rest = *[*strides, n, n][:2], coordinates, ticket
    gpu_of(ticket).launch(_SPEC, "trace", n, *triangle, *rest)


def colours_of(indptr: DeviceArray, indices: DeviceArray) -> DeviceArray:
    """Each row's first colour that none of its entries below the diagonal has."""
    gpu, n = gpu_of(indptr), len(indptr) - 1
    ticket, colours = gpu.each_all_ones((1, np.uint64), (n, np.int32))
    gpu.launch(_SPEC, "colour", n, indptr, indices, n, colours, ticket)
    return colours
