"""Grouping rows into boxes, for both planners.

The boxes lie in three coordinates that never fall along a dependency, so no two form a cycle. Any
matrix has such coordinates. On a grid they follow its directions, so the boxes are compact.
"""

from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from ..._types import Array
from .intrinsics import word
from .jit import kernel
from .ordering import off_diagonal

# Where a long array is sampled, as shares of its length: evenly, and in step with no grid.
SAMPLE = np.sort(np.arange(1024) * ((5**0.5 - 1) / 2) % 1)
GAP = 2.5  # Distances this many times apart, with none between, belong to different directions.


class Space(NamedTuple):
    coordinates: tuple[Array, Array, Array]  # By row.
    extents: list[int]


def _sample(size: int) -> Array:
    return (SAMPLE * size).astype(np.int64)


def find_strides(indptr: Array, indices: Array) -> list[int]:
    """Up to two distances from the diagonal that separate the directions of a grid."""
    entries = _sample(len(indices)).astype(indptr.dtype)
    rows = np.searchsorted(indptr, entries, "right") - 1
    distances = np.sort(abs(rows - indices[entries]))
    distances = distances[distances > 0]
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


@kernel
def _find_paths(
    indptr: Array,
    indices: Array,
    lower: bool,
    heads: Array,
    successor: Array,
    near: int,
    far: int,
    second: Array,
    third: Array,
) -> None:
    for chain in range(heads.size):
        row, y, z = word(heads, chain), 0, 0
        while row >= 0:
            begin, end = off_diagonal(indptr, row, lower)
            for at in range(begin, end):
                other = word(indices, at)
                y = max(y, word(second, other) + (abs(row - other) >= near))
                z = max(z, word(third, other) + (abs(row - other) >= far))
            row = word(successor, row)
        row = word(heads, chain)
        while row >= 0:
            second[np.uint64(row)], third[np.uint64(row)] = y, z
            row = word(successor, row)


def find_coordinates(
    indptr: Array,
    indices: Array,
    lower: bool,
    heads: Array,
    successor: Array,
    levels: Array,
    strides: list[int],
) -> Space:
    """The levels, and the longest paths that count only the entries beyond each stride.

    A chain of rows, which starts at one of ``heads`` and follows ``successor`` until that is -1,
    stays together. The heads are in dependency order.
    """
    second, third = np.full((2, len(levels)), -1, np.int32)
    near, far = [*strides, len(levels)][:2]
    _find_paths(indptr, indices, lower, heads, successor, near, far, second, third)
    coordinates = levels, second, third
    return Space(coordinates, [int(coordinate.max()) + 1 for coordinate in coordinates])


def cross_section(space: Space) -> tuple[Array, int]:
    """The rows of a typical level, and the number of distinct points that they lie on."""
    levels, second, third = space.coordinates
    middle = np.flatnonzero(levels == np.sort(levels[_sample(len(levels))])[len(SAMPLE) // 2])
    points = second[middle].astype(np.int64) * space.extents[2] + third[middle]
    return middle, len(np.unique(points))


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


@kernel
def _find_boxes(
    coordinates: tuple[Array, ...], sides: tuple[int, ...], occupied: Array, box: Array
) -> None:
    for row in range(box.size):
        x = np.uint32(coordinates[0][row]) // np.uint32(sides[0])
        y = np.uint32(coordinates[1][row]) // np.uint32(sides[1])
        z = np.uint32(coordinates[2][row]) // np.uint32(sides[2])
        occupied[x, y, z] = True
        box[row] = (x * occupied.shape[1] + y) * occupied.shape[2] + z


def find_boxes(space: Space, sides: tuple[int, int, int]) -> tuple[Array, Array] | None:
    """Each row's box, as a flat index into the 3-D array that says which boxes are occupied.

    Returns those two, or None if there are more boxes than rows. It overwrites the second
    coordinate.
    """
    counts = [-(-extent // side) for extent, side in zip(space.extents, sides, strict=True)]
    if prod(counts) > len(box := space.coordinates[1]):
        return None
    occupied = np.zeros(counts, bool)
    _find_boxes(space.coordinates, sides, occupied, box)
    return box, occupied
