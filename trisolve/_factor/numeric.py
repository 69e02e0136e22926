"""The numeric step: from A's values to those of its factors, on the back end where A lies."""

from typing import NamedTuple

from .._backends.base import Answer, Part, Task
from .._data.arrays import array_module, like, on_device, to_host
from .._data.formats import FLOAT64, promote
from .._data.indexing import taken
from .._data.maps import EntryMap, located
from .._data.progress import announce
from .._data.sparsity import entry_at, rows_of
from .._data.triangle import outside_pattern
from .._solve.reading import Source
from .._types import Array, DType, HostArray
from . import validation
from .equilibration import norms
from .factor_map import FactorMap
from .factors import Factors, Report
from .faults import bad_pivot, out_of_range
from .narrow import Narrow, in_narrow_format
from .ssor import relaxation


class _Checks(NamedTuple):
    """Questions on A. A GPU factorises without waiting for them, and answers all at once."""

    is_known: Answer = True  # Whether it has the listing that the map was made for.
    is_outside: Answer = False  # Whether it has a nonzero for which the factors have no place.
    is_read: Answer = False  # If true, the triangle that is read has a nonzero off the diagonal.

    @property
    def fail(self) -> bool:
        return not self.is_known or bool(self.is_outside)


def factorise(
    source: Source, factor_map: FactorMap, scale: bool, is_known: Answer = True
) -> Factors[Array] | None:
    """The factors of a matrix that has the frame's scaling in it; None unless ``is_known``.

    They lie where A does: in the map's packing if it has one, and else in their sparsities' order.
    """
    recipe, outside, data = factor_map.recipe, factor_map.outside, source.data
    announce(len(source.indices), "computing %s", recipe.title)
    answers = (validation.has_nonzero(data, at) for at in (outside, factor_map.witness))
    checks = _Checks(is_known, *answers)
    if recipe.is_plain_elimination:
        factors = _eliminate(source, factor_map, checks)
    elif checks.fail:
        factors = None
    elif recipe.method == "ssor":
        factors = relaxation(source, factor_map)
    else:
        factors = in_narrow_format(_eliminate, source, factor_map, scale)
    if not checks.is_known:
        return None
    if checks.is_outside:
        offsets = to_host(outside)
        raise outside_pattern(entry_at(source, int(offsets[to_host(data)[offsets] != 0][0])))
    if recipe.reads_lower is not None and not checks.is_read:
        validation.refuse_unread(source, recipe.reads_lower)
    return factors


def _eliminate(
    source: Source,
    factor_map: FactorMap,
    checks: _Checks | None = None,
    narrow: Narrow | None = None,
) -> Factors[Array] | None:
    """Incomplete Cholesky, with each shift in turn, or LU; None if the checks fail."""
    recipe, frame, is_cholesky = factor_map.recipe, factor_map.frame, factor_map.flip is not None
    values, precision, ones = narrow or (source.data, None, None)
    has_both = is_cholesky and recipe.reads_lower is None
    # A kernel only raises a doubt, and early enough that its own rounding does not matter.
    tolerance = validation.hermitian_tolerance(source.dtype) / 2
    unseen = _doubt_unseen(source, factor_map, tolerance if has_both else None)
    lower, upper = _parts(factor_map, values.dtype)
    task = Task(values, lower, upper, factor_map.flip, factor_map.schedule)._replace(
        has_both=has_both,
        tolerance=tolerance,
        floors=_floors(source, factor_map) if recipe.drop and not is_cholesky else None,
        modification=_modification(values, factor_map, ones),
        precision=precision,
    )
    for attempt, shift in enumerate(recipe.shifts):
        if attempt:
            announce(len(source.indices), "factorising again with shift %g", shift)
        verdict = factor_map.backend.factorise(task._replace(shift=shift))
        if checks and checks.fail:
            return None
        if attempt == 0 and (verdict.doubt or unseen):
            if is_cholesky:
                validation.refuse_incurable(source, recipe)
            else:
                validation.check_finite(source.to_scipy(), None)
        if verdict.breakdown < 0:
            break
    else:
        row = frame.row_of_a(verdict.breakdown)
        if is_cholesky or verdict.is_finite:
            raise bad_pivot(recipe, row, shift if is_cholesky else None)
        raise out_of_range(row, FLOAT64 if precision is None else precision)
    if verdict.out_of_range >= 0:
        raise out_of_range(frame.row_of_a(verdict.out_of_range), values.dtype)
    replaced = int((task.floors[1] < 0).sum()) if task.floors else 0
    report = Report(shift if is_cholesky else None, replaced=replaced)
    return Factors(lower.result, None if upper.result is lower.result else upper.result, report)


def _parts(factor_map: FactorMap, dtype: DType) -> list[Part]:
    """L and U, with room for their values. Without a packing, Cholesky's two share one array."""
    triangles, slots, flip = factor_map.triangles, [*factor_map.packing], factor_map.flip
    for own in () if slots else triangles if flip is None else triangles[:1]:
        slots.append(array_module(own.indices).arange(own.nnz, dtype=own.offset_dtype))
    results = factor_map.backend.room([*map(len, slots)], dtype, bool(factor_map.packing))
    if len(slots) == 1:
        slots, results = [*slots, flip], 2 * results
    return [*map(Part, triangles, factor_map.sources, slots, results)]


def _doubt_unseen(source: Source, factor_map: FactorMap, tolerance: float | None) -> Answer:
    """Whether an entry that no kernel reads is not finite, or is too far from its mirror."""
    offsets, ops = factor_map.dropped, factor_map.backend
    if not offsets.size:
        return validation.has_nonzero(source.data, factor_map.unmatched)
    dtype = promote(source.data.dtype, FLOAT64)
    own = ops.gather(source.data, EntryMap(offsets), dtype)
    if tolerance is None or not on_device(own):  # On the host, to doubt costs less than to compare.
        return tolerance is not None or ops.has_nonfinite(own)
    rows, columns = rows_of(source)[offsets], source.indices[offsets]
    places = located(source, (columns, rows), (rows, rows), (columns, columns))
    mirror, first, second = (ops.gather(source.data, EntryMap(at), dtype) for at in places)
    allowed = tolerance * abs(first) ** 0.5 * abs(second) ** 0.5
    return not (abs(own - mirror.conj()) <= allowed).all()


def _floors(source: Source, factor_map: FactorMap) -> tuple[Array, Array]:
    """``Recipe.floor`` for each row of the factors, in proportion to that row's largest entry."""
    ones, orders = array_module(source.data).ones(factor_map.lower.n), factor_map.frame.orders
    sizes, (least, substitute) = norms(source, ones, ones)[0], factor_map.recipe.floor
    sizes = taken(sizes, like(sizes, orders[0].order)) if orders else sizes
    return least * sizes, substitute * sizes


def _modification(
    values: Array, factor_map: FactorMap, v: HostArray | None
) -> tuple[float, Array | None, Array | None] | None:
    """A task's modification. A ``v`` takes the place of the map's."""
    if not factor_map.modification:
        return None
    (own, columns, sums), ops, lost = factor_map.modification, factor_map.backend, None
    v, dtype = own if v is None else v, promote(values.dtype, FLOAT64)
    if sums:
        terms = ops.gather(values, EntryMap(factor_map.dropped), dtype)
        if factor_map.recipe.reads_lower is not None:
            terms = array_module(terms).concatenate([terms, terms.conj()])
        terms = terms if v is None else ops.convert(terms, dtype, factors=taken(v, columns))
        lost = ops.gather(terms, sums, dtype)
    return factor_map.recipe.modified, v, lost
