"""Grouping rows into boxes, for both planners.

The boxes lie in three coordinates that never fall along a dependency, so no two form a cycle. Any
matrix has such coordinates. On a grid they follow its directions, so the boxes are compact.
"""

from collections.abc import Callable
from math import isqrt
from typing import NamedTuple

import numpy as np

from .._data.sparsity import Sparsity
from .._types import Array, HostArray
from ..kernels.cpu.ordering import dependency_order, find_paths, levels_of

SAMPLES = 1024
GAP = 2.5  # Distances this many times apart, with none between, belong to different directions.


class Space(NamedTuple):
    """A row's level, and the longest paths to it that count only entries beyond each stride."""

    coordinates: tuple[Array, ...]  # int32, by row.
    extents: list[int]
    middle: int  # A typical level: the median of those of the rows that ``sample_of`` names.

    @classmethod
    def of(cls, coordinates: tuple[Array, ...], largest: list[int], sample: HostArray) -> "Space":
        middle = int(np.sort(sample)[len(sample) // 2]) if len(sample) else 0
        return cls(coordinates, [int(own) + 1 for own in largest], middle)

    @property
    def levels(self) -> Array:
        return self.coordinates[0]

    @property
    def depth(self) -> int:
        """The number of levels."""
        return self.extents[0]


def sample_of(size: int) -> HostArray:
    """Offsets into a long array that spread evenly, and are in step with no grid."""
    count = min(SAMPLES, size // 64 + 1, size)  # They may pass to a GPU.
    return (np.arange(count) * ((5**0.5 - 1) / 2) % 1.0 * size).astype(np.int64)


def distances_of(sparsity: Sparsity, offsets: HostArray) -> HostArray:
    """How far these entries lie from the diagonal."""
    return abs(sparsity.indptr[1:].searchsorted(offsets, "right") - sparsity.indices[offsets])


def find_strides(
    sparsity: Sparsity, measure: Callable[[Sparsity, HostArray], HostArray] = distances_of
) -> list[int]:
    """Up to two distances from the diagonal that separate the directions of a grid."""
    return strides_in(measure(sparsity, sample_of(sparsity.nnz))) if sparsity.nnz else []


def strides_in(distances: HostArray) -> list[int]:
    """The same, from a sample of the entries' distances."""
    distances = np.sort(distances[distances > 0])
    # A gap may hold a few outliers, such as the entries of a periodic or ragged boundary.
    outliers = len(distances) // 50 + 1
    gaps: list[int] = []
    ratios = distances[outliers:] / distances[:-outliers]
    ratios[: 2 * outliers] = 0  # The few smallest distances of any matrix lie far apart.
    while len(gaps) < 2 and ratios.max(initial=0) >= GAP:
        at = int(ratios.argmax())
        gaps.append(isqrt(int(distances[at]) * int(distances[at + outliers])) + 1)
        ratios[max(at - outliers, 0) : at + outliers + 1] = 0
    return sorted(gaps)


def find_space(
    sparsity: Sparsity,
    strides: list[int],
    levels: HostArray | None = None,
    chains: tuple[HostArray, HostArray] | None = None,
) -> Space:
    """The space of a triangle on the host. Without strides, it has only the levels.

    ``chains`` is the heads and successors of ``find_paths``; by default each row stands alone.
    """
    n = sparsity.n
    levels = levels_of(*sparsity.csr, n) if levels is None else levels
    coordinates = [levels]
    if strides:
        chains = chains or (dependency_order(n, sparsity.lower), np.full(n, -1, np.int32))
        coordinates += [*np.full((2, n), -1, np.int32)]
        find_paths(*sparsity.csr, *chains, *[*strides, n][:2], *coordinates[1:])
    largest = [own.max(initial=-1) for own in coordinates]
    return Space.of(tuple(coordinates), largest, levels[sample_of(n)])


def cross_section(space: Space) -> tuple[HostArray, int]:
    """The rows of a typical level, and the number of distinct points that they lie on."""
    levels, second, third = space.coordinates
    middle = np.flatnonzero(levels == space.middle)
    points = np.sort(second[middle].astype(np.int64) * space.extents[2] + third[middle])
    return middle, 1 + int((points[1:] != points[:-1]).sum())


def best_sides(space: Space, most_points: int, volume: int) -> tuple[int, int, int]:
    """The sides that leave the fewest boxes on a path from corner to corner.

    A box has at most so many points in each level, and ``volume`` points in all.
    """
    sides, extents = np.arange(1, most_points + 1), space.extents
    y, z = np.nonzero(np.outer(sides, sides) <= most_points)
    y, z = y + 1, z + 1
    x = np.maximum(volume // (y * z), 1).clip(max=extents[0])
    best = np.argmin(extents[0] / x + np.maximum(extents[1] / y, 1) + np.maximum(extents[2] / z, 1))
    return int(x[best]), int(y[best]), int(z[best])


def box_counts(space: Space, sides: tuple[int, int, int]) -> list[int]:
    """The number of boxes in each direction. There must be no more in all than there are rows."""
    return [-(-extent // side) for extent, side in zip(space.extents, sides, strict=True)]


def boxes_of(space: Space, sides: tuple[int, int, int]) -> HostArray:
    """Each row's box, as a flat index."""
    box, counts = space.coordinates[0] // sides[0], box_counts(space, sides)
    for axis in 1, 2:
        box *= counts[axis]
        box += space.coordinates[axis] // sides[axis]
    return box
