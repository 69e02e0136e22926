"""Short vectors for Numba: their loads, stores and arithmetic, in every format.

A ``Lanes`` value holds a few numbers; complex ones are interleaved. LLVM maps the vectors
to whatever the processor has, so the order of operations is the same everywhere. Loads widen to the
dtype of the array ``like`` and stores round to the array's own. Indices count elements of the
flattened array and are not checked.

An element may be a row of a few right-hand sides, from ``by_rows``. A lane then holds the whole
row, and each of its numbers goes through the same operations as if it were alone.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from .elements import (
    address_of,
    columns_of,
    integers,
    number_of,
    part_bytes,
    parts_of,
    picked,
    read,
    read_each,
    reals_of,
    room_of,
    vector_of,
    write,
    write_each,
)
from .emit import component, convert, escape, filled, magnitude, shaped
from .intrinsics import I32, I64, Builder, Value, call, operation, prefetch_at

WIDTH = 8  # Lanes over rows, or over the entries of a row.
COLUMNS = 16  # Lanes across right-hand sides.
ROW_COLUMNS = 8  # The most right-hand sides that share a lane. More pay for lanes of their own.


class Lanes(types.Type):
    def __init__(self, dtype: types.Type, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, vector_of(kind.dtype, kind.count))


def _loaded(array: types.Array, like: types.Array, count: int) -> Lanes:
    return Lanes(like.dtype if columns_of(array.dtype) > 1 else number_of(like.dtype), count)


def _splat(builder: Builder, scalar: ir.Value, count: int) -> ir.Value:
    one = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, I32(0))
    return picked(builder, one, [0] * count)


def _repeated(builder: Builder, vector: ir.Value, like: ir.Value, reals: int = 1) -> ir.Value:
    """Each number, of so many real parts, as often in a row as it takes to fill ``like``."""
    times = like.type.count // vector.type.count
    places = (i // reals // times * reals + i % reals for i in range(like.type.count))
    return picked(builder, vector, places)


def _any(builder: Builder, flags: ir.Value) -> ir.Value:
    word = builder.bitcast(flags, ir.IntType(flags.type.count))
    return builder.icmp_unsigned("!=", word, filled(word, 0))


def _places(builder: Builder, array: Value, base: Value, places: Value) -> list[ir.Value]:
    """The addresses of array[base + places]."""
    origin = builder.gep(array.ir, [base.ir])
    return [builder.gep(origin, [at]) for at in cgutils.unpack_tuple(builder, places.ir)]


def _widened(builder: Builder, vector: ir.Value, array: Value, like: Value) -> ir.Value:
    return convert(builder, vector, array.kind.dtype, like.kind.dtype)


def _rarely(
    builder: Builder, condition: ir.Value, usual: ir.Value, mend: Callable[[], ir.Value]
) -> ir.Value:
    """``mend()`` if the condition holds. Unlike a select, a branch is off the critical path."""
    before = builder.block
    with builder.if_then(condition, likely=False):
        mended, rare = mend(), builder.block
    result = builder.phi(usual.type)
    result.add_incoming(usual, before)
    result.add_incoming(mended, rare)
    return result


def _is_nan(builder: Builder, vector: ir.Value) -> ir.Value:
    return _any(builder, builder.fcmp_unordered("uno", vector, vector))


def _publishable(builder: Builder, value: Value, array: Value) -> ir.Value:
    narrow = convert(builder, value.ir, value.kind.dtype, array.kind.dtype)
    is_nan = _is_nan(builder, value.ir)
    return _rarely(builder, is_nan, narrow, lambda: escape(builder, narrow, array.kind.dtype))


def _as_read(builder: Builder, value: Value, array: Value) -> ir.Value:
    narrow = convert(builder, value.ir, value.kind.dtype, array.kind.dtype)
    return _widened(builder, narrow, array, value)


def _first(builder: Builder, live: Value, dtype: types.Type) -> ir.Value:
    """The mask of the first ``live`` lanes."""
    lanes = integers((i // parts_of(dtype) for i in range(COLUMNS * parts_of(dtype))), I64)
    return builder.icmp_signed("<", lanes, _splat(builder, live.ir, lanes.type.count))


@operation(lambda array, at, like, count: _loaded(array, like, count.literal_value))
def load(builder: Builder, array: Value, at: Value, like: Value, count: Value) -> ir.Value:
    """array[at : at + count]."""
    return _widened(builder, read(builder, array, at.ir, count.kind.literal_value), array, like)


@operation(lambda array, at, value: types.none)
def store(builder: Builder, array: Value, at: Value, value: Value) -> None:
    """array[at : at + lanes] = value, for an array that no solve waits on."""
    write(builder, array, at.ir, convert(builder, value.ir, value.kind.dtype, array.kind.dtype))


@operation(lambda code, at, count: types.UniTuple(types.int64, count.literal_value))
def words(builder: Builder, code: Value, at: Value, count: Value) -> ir.Value:
    """code[at : at + count], none of which is negative."""
    lanes = range(count.kind.literal_value)
    places = (builder.gep(code.ir, [builder.add(at.ir, I64(lane))]) for lane in lanes)
    return cgutils.pack_array(builder, [builder.zext(builder.load(p), I64) for p in places])


@operation(lambda code, at: types.UniTuple(types.int64, WIDTH))
def joined_words(builder: Builder, code: Value, at: Value) -> ir.Value:
    """``words``, loaded 64 little-endian bits at a time, since a gather waits for its loads."""
    bits, found = code.kind.dtype.bitwidth, []
    for lane in range(0, WIDTH, 64 // bits):
        address = address_of(builder, code, builder.add(at.ir, I64(lane)), I64)
        joined = builder.load(address, align=bits // 8)
        for shift in range(0, 64, bits):
            found.append(builder.and_(builder.lshr(joined, I64(shift)), I64((1 << bits) - 1)))
    return cgutils.pack_array(builder, found)


@operation(lambda array, base, places, like: Lanes(like.dtype, places.count))
def gather(builder: Builder, array: Value, base: Value, places: Value, like: Value) -> ir.Value:
    """array[base + places]."""
    found = read_each(builder, array, _places(builder, array, base, places))
    return _widened(builder, found, array, like)


@operation(lambda value, code, at, rows: value)
def unless_padding(builder: Builder, value: Value, code: Value, at: Value, rows: Value) -> ir.Value:
    """Zero the lanes whose column, code[at + lane], is their own row, code[rows + lane]."""
    columns, own = (read(builder, code, start.ir, WIDTH) for start in (at, rows))
    parts = room_of(value.kind.dtype)
    real = builder.icmp_unsigned("!=", columns, own)
    real = picked(builder, real, (i // parts for i in range(WIDTH * parts)))
    return builder.select(real, value.ir, filled(value.ir, 0.0))


@operation(lambda value, count, rest: value)
def first_lanes(builder: Builder, value: Value, count: Value, rest: Value) -> ir.Value:
    """So many lanes of one vector, and then those of another."""
    lanes = integers(i // room_of(value.kind.dtype) for i in range(value.ir.type.count))
    limit = _splat(builder, builder.trunc(count.ir, I32), lanes.type.count)
    return builder.select(builder.icmp_signed("<", lanes, limit), value.ir, rest.ir)


@operation(lambda value, first, count: Lanes(value.dtype, count.literal_value))
def cycled(builder: Builder, value: Value, first: Value, count: Value) -> ir.Value:
    """So many lanes from the ``first`` on, going round from the last to lane 0."""
    room = room_of(value.kind.dtype)
    start, size = first.kind.literal_value * room, count.kind.literal_value * room
    return picked(builder, value.ir, ((start + i) % value.ir.type.count for i in range(size)))


@operation(lambda array, at, like, live: Lanes(like.dtype, 1 if live == types.none else COLUMNS))
def load_columns(builder: Builder, array: Value, at: Value, like: Value, live: Value) -> ir.Value:
    """array[at : at + min(live, COLUMNS)], then zeros; one number if ``live`` is None."""
    if live.kind == types.none:
        return _widened(builder, read(builder, array, at.ir, 1), array, like)
    kind = vector_of(array.kind.dtype, COLUMNS)
    address = address_of(builder, array, at.ir, kind)
    found = cgutils.alloca_once(builder, kind)
    with builder.if_else(_is_whole(builder, live)) as (whole, part):
        with whole:
            builder.store(builder.load(address, align=part_bytes(array)), found)
        with part:
            rest = I32(part_bytes(array)), _first(builder, live, array.kind.dtype), kind(None)
            some = call(builder, "llvm.masked.load", kind, [kind, address.type], address, *rest)
            builder.store(some, found)
    return _widened(builder, builder.load(found), array, like)


def _is_whole(builder: Builder, live: Value) -> ir.Value:
    # A masked access is slow even when its mask is full.
    return builder.icmp_signed(">=", live.ir, I64(COLUMNS))


def _write_columns(builder: Builder, x: Value, at: Value, vector: ir.Value, live: Value) -> None:
    address = address_of(builder, x, at.ir, vector.type)
    if live.kind == types.none:
        builder.store(vector, address, align=part_bytes(x))
        return
    with builder.if_else(_is_whole(builder, live)) as (whole, part):
        with whole:
            builder.store(vector, address, align=part_bytes(x))
        with part:
            rest = address, I32(part_bytes(x)), _first(builder, live, x.kind.dtype)
            overloads = [vector.type, address.type]
            call(builder, "llvm.masked.store", ir.VoidType(), overloads, vector, *rest)


@operation(lambda x, at, value, live: types.none)
def store_columns(builder: Builder, x: Value, at: Value, value: Value, live: Value) -> None:
    """The inverse of ``load_columns``, for a partial sum in x's own dtype."""
    _write_columns(builder, x, at, value.ir, live)


@operation(lambda x, at, value, live: value)
def publish_columns(builder: Builder, x: Value, at: Value, value: Value, live: Value) -> ir.Value:
    """``store_columns`` for a result. Returns the value as a reader would see it."""
    _write_columns(builder, x, at, _publishable(builder, value, x), live)
    return _as_read(builder, value, x)


@operation(lambda x, at, value: value)
def publish(builder: Builder, x: Value, at: Value, value: Value) -> ir.Value:
    """x[at : at + lanes] = value. Returns the value as a reader would see it."""
    vector = _publishable(builder, value, x)
    write(builder, x, at.ir, vector)
    return _as_read(builder, value, x)


@operation(lambda x, base, places, value: types.none)
def scatter(builder: Builder, x: Value, base: Value, places: Value, value: Value) -> None:
    """x[base + places] = value. Where two lanes have one place, the later one stays."""
    write_each(builder, x, _places(builder, x, base, places), _publishable(builder, value, x))


@operation(lambda array, base, places, value: types.none)
def store_each(builder: Builder, array: Value, base: Value, places: Value, value: Value) -> None:
    """``scatter`` for partial sums in their own dtype. Here the earlier of two lanes stays."""
    room, lanes = room_of(array.kind.dtype), range(value.kind.count)
    backwards = picked(builder, value.ir, (i * room + j for i in lanes[::-1] for j in range(room)))
    write_each(builder, array, _places(builder, array, base, places)[::-1], backwards)


@operation(lambda like, number, count: Lanes(like.dtype, count.literal_value))
def constant(builder: Builder, like: Value, number: Value, count: Value) -> ir.Value:
    """A real whole number in every lane."""
    dtype, lanes = like.kind.dtype, count.kind.literal_value
    one = [float(number.kind.literal_value), 0.0][: reals_of(dtype)]
    return ir.Constant(vector_of(dtype, lanes), one * (room_of(dtype) // len(one) * lanes))


@operation(lambda like, live: Lanes(like.dtype, 1 if live == types.none else COLUMNS))
def zero_columns(builder: Builder, like: Value, live: Value) -> ir.Value:
    """Zeros, as many as ``load_columns`` gives."""
    return vector_of(like.kind.dtype, 1 if live.kind == types.none else COLUMNS)(None)


@operation(lambda array, at, aligned: types.none)
def prefetch_lanes(builder: Builder, array: Value, at: Value, aligned: Value) -> None:
    """Ask for the lines of WIDTH elements: those from ``at`` on, or if ``aligned`` around it."""
    lines = range(0, WIDTH * parts_of(array.kind.dtype) * part_bytes(array), 64)
    is_moved = aligned.kind.literal_value and len(lines) > 1
    first = builder.and_(at.ir, I64(-WIDTH)) if is_moved else at.ir
    for offset in lines:
        start = address_of(builder, array, first, ir.IntType(8))
        prefetch_at(builder, builder.gep(start, [I64(offset)]))


@operation(lambda value: types.boolean)
def is_nonzero(builder: Builder, value: Value) -> ir.Value:
    return _any(builder, builder.fcmp_unordered("!=", value.ir, filled(value.ir, 0.0)))


def _multiply_add(
    builder: Builder, a: ir.Value, x: ir.Value, addend: ir.Value, dtype: types.Type
) -> ir.Value:
    def fused(*operands: ir.Value) -> ir.Value:
        return call(builder, "llvm.fmuladd", x.type, [x.type], *operands)

    if reals_of(dtype) == 1:
        return fused(a, x, addend)
    places = range(x.type.count)
    real, imaginary = (picked(builder, a, (i & ~1 | part for i in places)) for part in (0, 1))
    signs = ir.Constant(x.type, [-1.0, 1.0] * (x.type.count // 2))
    swapped = picked(builder, x, (i ^ 1 for i in places))
    return fused(builder.fmul(imaginary, signs), swapped, fused(real, x, addend))


@operation(lambda total, a, x: total)
def minus_product(builder: Builder, total: Value, a: Value, x: Value) -> ir.Value:
    """total - a x, fused where the processor can. A single a serves every lane."""
    factor = builder.fneg(_repeated(builder, a.ir, x.ir, reals_of(x.kind.dtype)))
    return _multiply_add(builder, factor, x.ir, total.ir, total.kind.dtype)


@operation(lambda total, a, x: total)
def plus_product(builder: Builder, total: Value, a: Value, x: Value) -> ir.Value:
    """total + a x, in the same way."""
    factor = _repeated(builder, a.ir, x.ir, reals_of(x.kind.dtype))
    return _multiply_add(builder, factor, x.ir, total.ir, total.kind.dtype)


@operation(lambda total, a, number: total)
def minus_rounded_product(builder: Builder, total: Value, a: Value, number: Value) -> ir.Value:
    """total - a number, with the bits that scalar code gives: nothing is fused."""
    size = a.ir.type.count
    if reals_of(a.kind.dtype) == 1:
        return builder.fsub(total.ir, builder.fmul(a.ir, _splat(builder, number.ir, size)))
    real, imaginary = (_splat(builder, builder.extract_value(number.ir, i), size) for i in (0, 1))
    swapped = picked(builder, a.ir, (i ^ 1 for i in range(size)))
    crossed = builder.fmul(swapped, builder.fmul(imaginary, a.ir.type([-1.0, 1.0] * (size // 2))))
    return builder.fsub(total.ir, builder.fadd(builder.fmul(a.ir, real), crossed))


@operation(lambda value: value)
def conjugated(builder: Builder, value: Value) -> ir.Value:
    if reals_of(value.kind.dtype) == 1:
        return value.ir
    return builder.fmul(value.ir, value.ir.type([1.0, -1.0] * (value.ir.type.count // 2)))


@operation(lambda total, partial: total)
def plus_lanes(builder: Builder, total: Value, partial: Value) -> ir.Value:
    """``total`` plus ``partial``, whose lanes are first summed pairwise down to as many."""
    vector = partial.ir
    while (half := vector.type.count // 2) >= total.ir.type.count:
        low, high = (picked(builder, vector, range(start, start + half)) for start in (0, half))
        vector = builder.fadd(low, high)
    return builder.fadd(total.ir, vector)


def _divide_real(builder: Builder, total: ir.Value, diagonal: ir.Value, limit: float) -> ir.Value:
    size = magnitude(builder, diagonal)
    extreme = builder.or_(
        builder.fcmp_ordered("<", size, filled(size, 1 / limit)),
        builder.fcmp_ordered(">", size, filled(size, limit)),
    )
    reciprocal = builder.fdiv(filled(diagonal, 1.0), diagonal)
    product = builder.fmul(total, _repeated(builder, reciprocal, total))

    def mend() -> ir.Value:
        quotient = builder.fdiv(total, _repeated(builder, diagonal, total))
        if extreme.type.count == 1:
            return quotient
        return builder.select(_repeated(builder, extreme, total), quotient, product)

    return _rarely(builder, _any(builder, extreme), product, mend)


def _divide_complex(
    builder: Builder, total: ir.Value, diagonal: ir.Value, dtype: types.Type
) -> ir.Value:
    width = component(dtype).bitwidth
    unit, top = (1 << 52, 2046) if width == 64 else (1 << 23, 254)
    swap = [i ^ 1 for i in range(diagonal.type.count)]
    bits = builder.bitcast(diagonal, shaped(ir.IntType(width), diagonal))
    exponent = builder.and_(bits, filled(bits, (top + 1) * unit))
    exponent = call(
        builder, "llvm.umax", bits.type, [bits.type], exponent, picked(builder, exponent, swap)
    )
    exponent = call(
        builder, "llvm.umin", bits.type, [bits.type], exponent, filled(bits, (top - 1) * unit)
    )
    # A power of two brings the diagonal near 1, so that its squared modulus is in range.
    scale = builder.bitcast(builder.sub(filled(bits, top * unit), exponent), diagonal.type)
    near_one = builder.fmul(diagonal, scale)
    squares = builder.fmul(near_one, near_one)
    signs = ir.Constant(diagonal.type, [1.0, -1.0] * (diagonal.type.count // 2))
    modulus = builder.fadd(squares, picked(builder, squares, swap))
    reciprocal = _repeated(builder, builder.fdiv(builder.fmul(near_one, signs), modulus), total, 2)
    scaled = builder.fmul(total, _repeated(builder, scale, total, 2))
    return _multiply_add(builder, reciprocal, scaled, filled(total, -0.0), dtype)


@operation(lambda total, diagonal: total)
def divided(builder: Builder, total: Value, diagonal: Value) -> ir.Value:
    """total / diagonal. A single diagonal serves every lane.

    The reciprocal does not wait for ``total``, which takes the division off the critical path. It
    is used only where both it and the diagonal are normal numbers.
    """
    dtype = total.kind.dtype
    if reals_of(dtype) == 2:
        return _divide_complex(builder, total.ir, diagonal.ir, dtype)
    limit = 2.0**1022 if component(dtype) == types.float64 else 2.0**126
    return _divide_real(builder, total.ir, diagonal.ir, limit)
