"""A graph's facts by row, in NumPy. ``kernels/cuda/graph.cuh`` works them out as it goes."""

import numpy as np

from ...._types import HostArray
from ....kernels.cpu.ordering import dependency_order
from .graph import Graph
from .layout import BATCH


def order_of(graph: Graph) -> HostArray:
    """The rows chain by chain, in dependency order."""
    sparsity, chains = graph.sparsity, graph.chains
    return chains.order if chains else dependency_order(sparsity.n, sparsity.lower)


def stages_of(graph: Graph) -> HostArray:
    return graph.stages - 1 - graph.space.levels if graph.is_reversed else graph.space.levels


def outer_of(graph: Graph) -> HostArray:
    """The entries in the columns of other chains."""
    return graph.chains.outer if graph.chains else graph.sparsity.off_diagonal_counts()


def log_lanes_of(graph: Graph, outer: HostArray) -> HostArray:
    """For rows with so many outer entries."""
    return (
        (BATCH << np.arange(graph.log_slots, dtype=np.int32)).searchsorted(outer).astype(np.int32)
    )
