"""How an array's elements lie in memory and in a vector, and the LLVM IR that moves them.

An element is a number, or a row of a few right-hand sides. It consists of real parts.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from .emit import component, element
from .intrinsics import I32, I64, Builder, Value, call

# A block's columns as a kernel takes them: as a tuple's length, which is part of its type.
Width: TypeAlias = tuple[int, ...] | None


def width_of(shape: tuple[int, ...]) -> Width:
    """For a vector or a block; None stands for one column."""
    return (0,) * shape[1] if shape[1:] > (1,) else None


class Row(types.Type):
    """Numba's records will not do: their symbols vary by process, so cached kernels would clash."""

    def __init__(self, number: types.Type, columns: int) -> None:
        self.number, self.columns, self.underlying_float = number, columns, component(number)
        super().__init__(f"Row({number}, {columns})")


@register_model(Row)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: Row) -> None:
        super().__init__(manager, row, ir.ArrayType(element(row), parts_of(row)))


@intrinsic
def by_rows(_: Any, block: types.Array, width: types.Type) -> Any:
    """A flattened row-major block, with an element for each row. It has an address and no size."""
    if width == types.none:
        return block(block, width), lambda context, builder, signature, values: values[0]
    kind = types.Array(Row(block.dtype, width.count), 1, "C")

    def generate(context: Any, builder: Builder, signature: Any, values: Any) -> ir.Value:
        rows = context.make_array(kind)(context, builder)
        rows.data = builder.bitcast(Value(context, builder, block, values[0]).ir, rows.data.type)
        return rows._getvalue()

    return kind(block, width), generate


def number_of(dtype: types.Type) -> types.Type:
    return dtype.number if isinstance(dtype, Row) else dtype


def columns_of(dtype: types.Type) -> int:
    return dtype.columns if isinstance(dtype, Row) else 1


def reals_of(dtype: types.Type) -> int:
    """How many real parts one number has."""
    return 2 if isinstance(number_of(dtype), types.Complex) else 1


def parts_of(dtype: types.Type) -> int:
    """How many real parts one element has."""
    return reals_of(dtype) * columns_of(dtype)


def room_of(dtype: types.Type) -> int:
    """The parts that an element takes in a vector. Three columns get a fourth of zeros."""
    return 1 << (parts_of(dtype) - 1).bit_length()


def vector_of(dtype: types.Type, count: int) -> ir.VectorType:
    return ir.VectorType(element(dtype), count * room_of(dtype))


def integers(numbers: Iterable[int], kind: ir.Type = I32) -> ir.Value:
    numbers = list(numbers)
    return ir.Constant(ir.VectorType(kind, len(numbers)), numbers)


def picked(builder: Builder, vector: ir.Value, places: Iterable[int]) -> ir.Value:
    return builder.shuffle_vector(vector, vector, integers(places))


def part_bytes(array: Value) -> int:
    return component(array.kind.dtype).bitwidth // 8


def address_of(builder: Builder, array: Value, at: ir.Value, pointee: ir.Type) -> ir.Value:
    return builder.bitcast(builder.gep(array.ir, [at]), pointee.as_pointer())


def _consecutive(builder: Builder, array: Value, at: ir.Value, count: int) -> list[ir.Value]:
    return [builder.gep(array.ir, [builder.add(at, I64(lane))]) for lane in range(count)]


def _read_row(builder: Builder, array: Value, address: ir.Value) -> ir.Value:
    kind, parts = vector_of(array.kind.dtype, 1), parts_of(array.kind.dtype)
    start = builder.bitcast(address, kind.as_pointer())
    if kind.count == parts:
        return builder.load(start, align=part_bytes(array))
    mask = integers((part < parts for part in range(kind.count)), ir.IntType(1))
    rest = start, I32(part_bytes(array)), mask, kind(None)
    return call(builder, "llvm.masked.load", kind, [kind, start.type], *rest)


def read_each(builder: Builder, array: Value, addresses: list[ir.Value]) -> ir.Value:
    """One vector of the elements at these addresses. LLVM gathers reals best as scalars."""
    if parts_of(array.kind.dtype) == 1:
        vector = ir.Constant(vector_of(array.kind.dtype, len(addresses)), None)
        for lane, address in enumerate(addresses):
            vector = builder.insert_element(vector, builder.load(address), I32(lane))
        return vector
    found = [_read_row(builder, array, address) for address in addresses]
    while len(found) > 1:
        both = integers(range(2 * found[0].type.count))
        found = [
            builder.shuffle_vector(*found[at : at + 2], both) for at in range(0, len(found), 2)
        ]
    return found[0]


def write_each(builder: Builder, x: Value, addresses: list[ir.Value], vector: ir.Value) -> None:
    """The inverse of ``read_each``."""
    if parts_of(x.kind.dtype) == 1:
        for lane, address in enumerate(addresses):
            builder.store(builder.extract_element(vector, I32(lane)), address)
        return
    room, parts = room_of(x.kind.dtype), parts_of(x.kind.dtype)
    for lane, address in enumerate(addresses):
        own = picked(builder, vector, range(lane * room, lane * room + parts))
        builder.store(own, builder.bitcast(address, own.type.as_pointer()), align=part_bytes(x))


def read(builder: Builder, array: Value, at: ir.Value, count: int) -> ir.Value:
    """One vector of array[at : at + count]."""
    if room_of(array.kind.dtype) > parts_of(array.kind.dtype):
        return read_each(builder, array, _consecutive(builder, array, at, count))
    address = address_of(builder, array, at, vector_of(array.kind.dtype, count))
    return builder.load(address, align=part_bytes(array))


def write(builder: Builder, x: Value, at: ir.Value, vector: ir.Value) -> None:
    """The inverse of ``read``."""
    if (room := room_of(x.kind.dtype)) > parts_of(x.kind.dtype):
        write_each(builder, x, _consecutive(builder, x, at, vector.type.count // room), vector)
    else:
        builder.store(vector, address_of(builder, x, at, vector.type), align=part_bytes(x))
