"""The launch of ``paths.cu``."""

import numpy as np

from ..._data.arrays import on_device
from ..._data.sparsity import Sparsity
from .. import boxes
from .runtime import Gpu
from .source import KernelSpec


def find_space(gpu: Gpu, sparsity: Sparsity, strides: list[int]) -> boxes.Space:
    """``boxes.find_space``, where the sparsity lies."""
    if not on_device(sparsity.indices):
        return boxes.find_space(sparsity, strides)
    n, ticket = sparsity.n, gpu.all_ones(1, np.uint64)
    coordinates = gpu.all_ones(3 * n, np.int32)
    triangle = sparsity.indptr, sparsity.indices, n, int(sparsity.lower)
    gpu.launch(
        KernelSpec("paths"), "trace", n, *triangle, *[*strides, n, n][:2], coordinates, ticket
    )
    return boxes.Space.of(*(coordinates[axis * n :][:n] for axis in range(3 if strides else 1)))
