"""Rounding a triangle to ``storage``, with its rows scaled by powers of two where that helps."""

from typing import NamedTuple

from .._backends.base import UNSCALED, ArrayOps, Scaling
from .._backends.choose import ops_for
from .._backends.cpu.ops import exponents_of, sizes_of
from .._data.arrays import array_module, moved, on_device, to_host
from .._data.formats import FLOAT16, FLOAT64, complex_if, holds, limits, own_format, promote
from .._data.indexing import largest_of, taken
from .._data.maps import EntryMap
from .._data.options import Options
from .._data.sparsity import rows_of
from .._data.triangle import Triangle
from .._types import Array, DType

# float16 has so little range that each row is pushed to the top of it. The other formats put the
# row's largest entry near 1, which leaves float32 arithmetic room on both sides.
_ROW_EXPONENT = {"float16": 14, "bfloat16": 0, "float32": 0, "float64": 0}
_COMFORTABLE = {
    "float16": (2.0**-14, 65504.0),
    "bfloat16": (2.0**-50, 2.0**50),
    "float32": (2.0**-50, 2.0**50),
    "float64": (2.0**-800, 2.0**800),
}


class Rounded(NamedTuple):
    """A triangle's values in ``storage``, where it lies. Even a transpose's keep the same order."""

    data: Array
    is_lossy: bool = False  # Whether rounding or scaling may have lost something of A.
    underflows: int = 0  # Entries that rounded to zero.
    subnormals: int = 0  # Entries that rounding left with fewer digits than the format has.
    scaling: Scaling = UNSCALED


def stored_dtype(matrix: DType, options: Options) -> DType:
    return complex_if(matrix.kind == "c", options.storage_for(matrix))


def narrows(matrix: DType, options: Options) -> bool:
    return not holds(options.storage_for(matrix), own_format(matrix))


def needs_shifts(ops: ArrayOps, values: Array, matrix: DType, options: Options) -> bool:
    """Whether the rows are scaled before they are stored."""
    storage = options.storage_for(matrix)
    # Even exact values need room in the arithmetic, once b is scaled to match them.
    cramped = options.may_normalise and storage != FLOAT16
    if not (cramped or (options.scale and narrows(matrix, options))):
        return False
    return bool(ops.exceeds(values, *_COMFORTABLE[storage.name]))


def _widened(values: Array, least: DType) -> Array:
    """The same numbers in a dtype that holds them, and that their array module computes in."""
    return ops_for(values).convert(values, promote(least, FLOAT64) if on_device(values) else least)


def _subnormals(wide: Array, stored: DType) -> int:
    sizes, normal = sizes_of(wide), float(limits(stored).smallest_normal)
    return int(array_module(sizes).count_nonzero((sizes > 0) & (sizes < normal)))


def _shifts(triangle: Triangle, options: Options, by_rows: bool) -> tuple[Array, Array]:
    """The exponent that scales each row, or each column; and the same for each entry."""
    sparsity, sizes = triangle.sparsity, sizes_of(_widened(triangle.data, triangle.data.dtype))
    groups = rows_of(sparsity) if by_rows else sparsity.indices
    largest = largest_of(sizes, groups, sparsity.n)
    shifts = _ROW_EXPONENT[options.storage_for(triangle.dtype).name] - exponents_of(largest)
    return shifts, taken(shifts, groups)


def _remedy(storage: DType, options: Options) -> str:
    wider = "precision='float64'" if storage == FLOAT64 else "a wider storage, up to 'float64'"
    if options.scale:
        return f"the row's entries span more than that format does, so pass {wider}"
    return f"pass scale=True, or, where one row spans more than that format does, {wider}"


def _rounded(triangle: Triangle, options: Options, shifts: Array | None = None) -> Rounded:
    """Scale each entry and round it, or raise ``OverflowError``."""
    ops, xp = ops_for(triangle.data), array_module(triangle.data)
    data = ops.convert(triangle.data, stored_dtype(triangle.dtype, options), shifts=shifts)
    if shifts is None and data.itemsize >= triangle.data.itemsize:
        return Rounded(data)

    storage, sparsity = options.storage_for(triangle.dtype), triangle.sparsity
    wide, given = (_widened(own, triangle.data.dtype) for own in (data, triangle.data))
    if (overflows := xp.isinf(wide) & xp.isfinite(given)).any():
        offset = int(overflows.argmax())
        value = to_host(triangle.data[offset])
        raise OverflowError(
            f"entry {sparsity.entry(offset)} is {value}, beyond {storage}'s "
            f"largest number, {float(limits(storage).max):g}; {_remedy(storage, options)}"
        )
    if (lost := wide[sparsity.diagonal_offsets] == 0).any():
        offset = int(sparsity.diagonal_offsets[int(lost.argmax())])
        raise OverflowError(
            f"the diagonal of row {sparsity.entry(offset)[0]}, "
            f"{to_host(triangle.data[offset])}, rounds to zero in {storage}; "
            f"{_remedy(storage, options)}"
        )
    if shifts is None and not narrows(triangle.dtype, options):
        return Rounded(data)  # A matrix in 16 bits, of which only a sum of duplicates can overflow.
    underflows = xp.count_nonzero(given) - xp.count_nonzero(wide)
    return Rounded(data, True, int(underflows), _subnormals(wide, data.dtype))


def _diagonal(triangle: Triangle, rounded: Rounded) -> Array:
    entries = EntryMap(triangle.sparsity.diagonal_sources)
    return ops_for(rounded.data).gather(rounded.data, entries, rounded.data.dtype)


def _rounded_by_columns(
    triangle: Triangle, options: Options, by_rows: Rounded
) -> tuple[Rounded, Array] | None:
    """The transpose of a scaled triangle, with row shifts of its own, if those serve it better.

    The triangle's row shifts, taken as column shifts, give exactly its transpose, which a symmetric
    preconditioner needs. But they spread x as widely as the rows, which a narrow x may not hold.
    So it gets its own if they round to the same matrix; or, for an x in float16, whose own rounding
    matters more, if they leave the diagonal all its digits.
    """
    if options.precision in (None, FLOAT64):
        return None
    shifts, each = _shifts(triangle, options, by_rows=False)
    try:
        own = _rounded(triangle, options, each)
    except OverflowError:
        return None
    if options.precision == FLOAT16:
        diagonal = _widened(_diagonal(triangle, own), triangle.data.dtype)
        return None if _subnormals(diagonal, own.data.dtype) else (own, shifts)
    return None if any(r.underflows or r.subnormals for r in (own, by_rows)) else (own, shifts)


def round_triangle(triangle: Triangle, options: Options, transpose: bool = False) -> Rounded:
    """Round a triangle, or its transpose, which cannot fail where the triangle does not."""
    rows = columns = each = None
    if needs_shifts(ops := ops_for(triangle.data), triangle.data, triangle.dtype, options):
        rows, each = _shifts(triangle, options, by_rows=True)
    narrow = _rounded(triangle, options, each)
    if transpose and rows is not None:
        own = _rounded_by_columns(triangle, options, narrow)
        narrow, rows, columns = (*own, None) if own else (narrow, None, rows)
    weights = None
    if options.may_normalise:
        weights = ops.weights(_diagonal(triangle, narrow))
        weights = weights if rows is None else weights + rows
    scaling = moved(Scaling(rows, columns, weights), triangle.sparsity.by_rows_of_a)
    return narrow._replace(scaling=scaling)
