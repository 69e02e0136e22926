"""Scales r and c for which the sizes in diag(r) A diag(c) do not depend on A's units.

Each column is divided by its diagonal, which takes the unknowns' units out exactly. What is left of
the equations' units is a similarity, which makes a row large where its column is small. A few
sweeps of balancing take that out. They stop early on purpose: in the end they would also make a
flow look like diffusion, by scales that grow exponentially along it.
"""

import math

import numpy as np

from .._data.arrays import array_module, on_device
from .._data.formats import limits
from .._data.indexing import largest_of, taken
from .._data.sparsity import rows_of
from .._data.validation import working_dtype
from .._solve.reading import Source
from .._types import Array, HostArray
from ..kernels.cpu.norms import measure
from .frame import Sides
from .matching import Matching

_MOST_SWEEPS = 40
_DAMPING = 0.35  # With 0.5, two rows that face each other would only swap their scales.
_MOMENTUM = 0.7  # It lets a few sweeps reach far.
_RANGE = 2.0**-511, 2.0**511  # The product of two scales stays finite.
NOT_MUCH_LARGER = 2.0
_DRIFT = 32.0  # How far new values may stray from the first ones before they get their own scales.
_DOMINANT = 2.2  # The 1-norm of a row whose diagonal, 1, nearly outweighs the rest.
_ROUGHLY_BALANCED = 8.0  # Enough for an estimate of an order of magnitude.
_SOUND = 100.0  # A diagonal that is nearer than this to its row's or column's largest entry.
_FAR = 1e4  # The ratio of a pivot and its diagonal, once either has swamped the other.


def norms(source: Source, r: Array, c: Array, adds: bool = False) -> Array:
    """The largest entry of each row, and of each column; or their sums, if it ``adds``.

    Only the host adds, since a GPU's sums would depend on a race.
    """
    if not on_device(r):
        arrays = source.indptr, source.indices, source.data
        measure(arrays, (r, c), adds, found := np.zeros((2, len(r))))
        return found
    xp, rows, sizes = array_module(r), rows_of(source), abs(source.in_double())
    sizes *= taken(c, source.indices)
    sizes *= taken(r, rows)
    return xp.stack([largest_of(sizes, keys, len(r)) for keys in (rows, source.indices)])


def _reciprocal(sizes: HostArray) -> HostArray:
    """Zero for a zero, so that it takes no part."""
    return (sizes > 0) / np.clip(sizes, *_RANGE)


def _by_diagonal(sizes: HostArray) -> Sides:
    """The scales from which balancing starts. The two sides share A's overall size."""
    present, largest = sizes > 0, sizes.max()
    ends = np.array([largest, np.where(present, sizes, largest).min()])
    middle = np.where(ends > 0, ends**0.25, 1.0).prod()
    return present / middle, _reciprocal(sizes / middle)


def _balanced(source: Source, r: HostArray, c: HostArray, enough: float) -> Sides:
    """Change r and c, but not r c, unless no row or column adds up to more than ``enough``."""
    sums, step = norms(source, r, c, adds=True), np.zeros(len(r))
    top = min(_RANGE[1], sums.max())  # In this order, a NaN counts as the largest.
    for sweep in range(0 if top <= enough else min(math.ceil(1.5 * math.log(top)), _MOST_SWEEPS)):
        across, down = np.clip(norms(source, r, c, adds=True) if sweep else sums, 1, _RANGE[1])
        step = _MOMENTUM * step + _DAMPING * np.log(down / across)
        change = np.exp(step)
        r, c = r * change, c / change
    return r, c


def _sound_sizes(source: Source, pivots: HostArray) -> HostArray:
    """The pivots' sizes, but for those that no longer show an unknown's units.

    One that has cancelled, as a singular A's last does, would make exact factors look unstable.
    One that has swamped the diagonals after it would hide that the factors are.
    """
    ones, diagonal = np.ones(len(pivots)), abs(source.to_scipy().diagonal())
    rows, columns = norms(source, ones, ones)
    sizes, around = np.where(_FAR * pivots < diagonal, diagonal, pivots), np.minimum(rows, columns)
    is_sound, is_swamped = _SOUND * diagonal > around, pivots > _FAR * diagonal
    if (is_sound & is_swamped).any():
        is_far = is_swamped | (_FAR * sizes < around)
        sizes = np.where(is_far, np.where(is_sound, diagonal, columns), sizes)
    return sizes


def units_of(source: Source, pivots: HostArray) -> HostArray:
    """The scales c, on the host, with pivots in double precision standing for A's diagonal."""
    r, c = _by_diagonal(sizes := abs(pivots))
    balanced = _balanced(source, r, c, _ROUGHLY_BALANCED)[1]
    if balanced is not c and ((sound := _sound_sizes(source, sizes)) != sizes).any():
        return _balanced(source, *_by_diagonal(sound), _ROUGHLY_BALANCED)[1]
    return balanced


def is_equilibrated(scaled: Source) -> bool:
    """Whether each row's and each column's largest entry is still near 1."""
    ones = array_module(scaled.data).ones(len(scaled.indptr) - 1)
    sizes = norms(scaled, ones, ones)
    return not ((sizes < 1 / _DRIFT) | (sizes > _DRIFT)).any()


def _from_duals(matching: Matching, source: Source) -> Sides | None:
    """The matching's own scales; None if they would take vectors of A's dtype out of its range."""
    rows, columns = matching.row_exponents[matching.rows], matching.column_exponents
    shift = (rows.max() + rows.min() - columns.max() - columns.min()) / 4
    exponents = np.array([rows - shift, columns + shift])
    if abs(exponents).max() >= limits(working_dtype(source.dtype)).maxexp / 2 - 1:
        return None
    return np.exp2(exponents[0]), np.exp2(exponents[1])


def equilibrate(source: Source, diagonal: HostArray, matching: Matching | None) -> Sides:
    """The scales for a matrix on the host, whose rows are matched already if there is a matching.

    Each row's largest entry becomes 1. The duals of a matching can grow exponentially too, so they
    are used only where they are needed.
    """
    r, c = _by_diagonal(diagonal)
    is_bounded = matching and norms(source, r, c).max() <= NOT_MUCH_LARGER
    if matching and not is_bounded and (duals := _from_duals(matching, source)):
        (r, c), is_bounded = duals, True
    start, (r, c) = c, _balanced(source, r, c, _DOMINANT)
    if is_bounded and c is not start and (top := norms(source, r, c).max()) > NOT_MUCH_LARGER:
        back = (start / c) ** (1 - 1 / math.log(top, NOT_MUCH_LARGER))  # Go only part of the way.
        r, c = r / back, c * back
    ones: HostArray = np.ones(len(r))
    for rows in r, ones:  # A column with no diagonal goes by the rows that have one, if it can.
        if not c.all():
            c = np.where(c > 0, c, _reciprocal(norms(source, rows, ones)[1]))
    c = np.clip(c, *_RANGE)
    return _reciprocal(norms(source, ones, c)[0]), c
