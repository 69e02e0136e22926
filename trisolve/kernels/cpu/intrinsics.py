"""Operations written in LLVM IR that Numba code can call, and those that any kernel may need."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Builder: TypeAlias = ir.IRBuilder
I16, I32, I64 = (ir.IntType(bits) for bits in (16, 32, 64))


def operation(returns: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turn ``emit(builder, *values)`` into a function that Numba code can call.

    ``returns`` maps the Numba types of the arguments to that of the result. Each value carries its
    Numba type as ``.kind`` and its IR as ``.ir``; for an array, that is the pointer to its data.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Builder, signature: Any, values: Any) -> Any:
            pairs = zip(signature.args, values, strict=True)
            result = emit(builder, *(Value(context, builder, *pair) for pair in pairs))
            return context.get_dummy_value() if result is None else result

        def typer(_: Any, *kinds: types.Type) -> Any:
            return returns(*kinds)(*kinds), generate

        typer.__name__ = typer.__qualname__ = emit.__name__
        typer.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return intrinsic(prefer_literal=True)(typer)

    return decorate


class Value:
    """An argument of an operation. Integers arrive as int64."""

    def __init__(self, context: Any, builder: Builder, kind: types.Type, value: ir.Value) -> None:
        self.kind, self.ir = kind, value
        if isinstance(kind, types.Array):
            self.ir = context.make_array(kind)(context, builder, value).data
        elif isinstance(kind, types.Integer | types.Optional):  # Optional: `None if ... else int`.
            self.ir = context.cast(builder, value, kind, types.int64)


def call(
    builder: Builder, name: str, returns: ir.Type, overloads: list[ir.Type], *values: ir.Value
) -> ir.Value:
    """Call a C function, or an LLVM intrinsic, whose name the types of ``overloads`` complete."""

    def suffix(kind: ir.Type) -> str:
        if isinstance(kind, ir.VectorType):
            return f"v{kind.count}{suffix(kind.element)}"
        return "p0" + suffix(kind.pointee) if kind.is_pointer else kind.intrinsic_name

    full_name = ".".join([name, *map(suffix, overloads)])
    signature = ir.FunctionType(returns, [value.type for value in values])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, full_name), values
    )


@operation(lambda array, at: types.int64)
def word(builder: Builder, array: Value, at: Value) -> ir.Value:
    """array[at], for integers, without Numba's test for a negative index."""
    extend = builder.sext if array.kind.dtype.signed else builder.zext
    return extend(builder.load(builder.gep(array.ir, [at.ir])), I64)


def prefetch_at(builder: Builder, address: ir.Value) -> None:
    address = builder.bitcast(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch", ir.VoidType(), [address.type], address, I32(0), I32(3), I32(1))


@operation(lambda array, at: types.none)
def prefetch(builder: Builder, array: Value, at: Value) -> None:
    """Ask for the cache line of array[at], which may lie outside the array."""
    prefetch_at(builder, builder.gep(array.ir, [at.ir]))


@operation(lambda: types.none)
def keep_loops_scalar(builder: Builder) -> None:
    """For a kernel whose loops take a few turns each, which is less than vectorising them costs."""
    builder.function.attributes.add("noimplicitfloat")


@operation(lambda: types.none)
def keep_loops_rolled(builder: Builder) -> None:
    """For a kernel whose loops have no registers to spare for unrolling."""
    builder.function.attributes.add("optsize")


@operation(lambda: types.none)
def forget_loads(builder: Builder) -> None:
    """Make the compiler load again what it has loaded before. It takes no instruction."""
    builder.fence("acquire", "singlethread")


@operation(lambda array: types.boolean)
def is_wide(builder: Builder, array: Value) -> ir.Value:
    """Whether its integers have more than 16 bits, as a constant."""
    return ir.IntType(1)(int(array.kind.dtype.bitwidth > 16))
