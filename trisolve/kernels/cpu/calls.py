"""Calling compiled kernels from another one, by their addresses.

That is how a Krylov loop applies a preconditioner with no return to Python, and with no second
compilation of its solves. Numba passes each field of an array, each integer and each None as one
machine word. The caller cleans up after a call on every platform, so a kernel that takes fewer
than ``WORDS`` ignores the rest.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock

from ..._types import Array, HostArray
from .intrinsics import I32, I64, Builder, Value, operation, word
from .jit import helper

WORDS = 62
# A line of the table: the address; which vectors are read and written; the words that take their
# addresses; and then the words.
ADDRESS, READS, WRITES, READ_AT, WRITE_AT, FIRST_WORD = range(6)
SOURCE, TARGET, SPARE = range(3)
NO_CALLS = np.empty((0, FIRST_WORD + WORDS), np.int64)


class KernelCall(NamedTuple):
    """``kernel(*arguments)`` reads one vector and writes another, which stand among them."""

    kernel: Any
    arguments: tuple[Any, ...]
    b: HostArray
    x: HostArray
    in_place: bool = True  # Whether those two may be the same.


@cache
def _address(kernel: Any, signature: tuple[types.Type, ...]) -> int:
    kernel.compile(signature)
    with global_compiler_lock:
        compiled = kernel.overloads[signature]
        return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


def _line(call: KernelCall, reads: int, writes: int) -> list[int]:
    words, places = list[int](), {}
    for own in call.arguments:
        if isinstance(own, np.ndarray):  # Its record of memory and its parent are not used.
            places[id(own)] = len(words) + 4
            words += 0, 0, own.size, own.itemsize, own.ctypes.data, *own.shape, *own.strides
        else:
            assert own is None or type(own) is int, "a bool takes less than a word on some stacks"
            words.append(own or 0)
    address = _address(call.kernel, tuple(map(call.kernel.typeof_pyval, call.arguments)))
    head = [address, reads, writes, places[id(call.b)], places[id(call.x)]]
    return head + words + [0] * (WORDS - len(words))


class Table(np.ndarray):
    """It holds the arrays whose addresses are among its words."""

    arguments: list[Any]


def table_of(calls: Sequence[KernelCall]) -> Table:
    """The calls as a chain from the source to the target."""
    lines, writes = [], TARGET
    for call in calls[:0:-1]:
        reads = writes if call.in_place else TARGET + SPARE - writes
        lines.append(_line(call, reads, writes))
        writes = reads
    table = np.array([_line(calls[0], SOURCE, writes), *lines[::-1]], np.int64).view(Table)
    table.arguments = [
        a for own in calls for a in own.arguments if a is not own.b and a is not own.x
    ]
    return table


@operation(lambda line, b, x: types.none)
def _call(builder: Builder, line: Value, b: Value, x: Value) -> None:
    def field(at: int) -> ir.Value:
        return builder.load(builder.gep(line.ir, [I64(at)]))

    words = cgutils.alloca_once(builder, I64, WORDS + 2)  # And room for a result and an error.
    places = [builder.gep(words, [I64(at)]) for at in range(WORDS + 2)]
    cgutils.raw_memcpy(builder, words, builder.gep(line.ir, [I64(FIRST_WORD)]), I64(WORDS), 8)
    for vector, at in (b, READ_AT), (x, WRITE_AT):
        builder.store(builder.ptrtoint(vector.ir, I64), builder.gep(words, [field(at)]))
    arguments = [*places[WORDS:], *map(builder.load, places[:WORDS])]
    kind = ir.FunctionType(I32, [own.type for own in arguments])
    builder.call(builder.inttoptr(field(ADDRESS), kind.as_pointer()), arguments)


@helper
def call_in_turn(table: Array, vectors: Array, source: int, target: int) -> None:
    """Run a table from one row of ``vectors`` to another. The last row is overwritten."""
    rows = source, target, len(vectors) - 1
    for at in range(len(table)):
        line = table[at]
        _call(line, vectors[rows[word(line, READS)]], vectors[rows[word(line, WRITES)]])
