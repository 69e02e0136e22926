"""Writing a Krylov method's algebra down, as instructions that either back end carries out.

A program is written once, before any number is known. Arithmetic on its ``Scalars`` and statements
about its ``Vectors`` append instructions, and neighbours that can share a sweep over the rows are
put in one pass. ``kernels/cpu/instructions.py`` describes the result.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from .._types import HostArray
from ..kernels.cpu import instructions as op
from ..kernels.cpu.instructions import ABSENT

# What the CUDA source shares with that file.
CONSTANTS = {name: value for name, value in vars(op).items() if name.isupper()}


@dataclass(frozen=True)
class _Numbered:
    """Consecutive vectors or scalars of a program; mostly just one."""

    program: "Program"
    first: int
    count: int = 1

    def __getitem__(self, at: int | slice) -> Self:
        own = range(self.first, self.first + self.count)[at]
        own = own if isinstance(own, range) else range(own, own + 1)
        return type(self)(self.program, own.start, len(own))

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + self.count)


class Scalars(_Numbered):
    def _result(self, operation: int, other: "Scalars | None" = None) -> "Scalars":
        result = self.program.scalars(1 if operation == op.INNER else self.count)
        self.program.append(operation, result, self, other, count=self.count)
        return result

    def __iadd__(self, other: "Scalars") -> "Scalars":
        self.program.append(op.SUM, self, self, other, count=self.count)
        return self

    def __mul__(self, other: "Scalars") -> "Scalars":
        return self._result(op.PRODUCT, other)

    def __truediv__(self, other: "Scalars") -> "Scalars":
        """The quotient by zero is zero."""
        return self._result(op.RATIO, other)

    def __itruediv__(self, other: "Scalars") -> "Scalars":
        self.program.append(op.RATIO, self, self, other, count=self.count)
        return self

    def __neg__(self) -> "Scalars":
        return self._result(op.NEGATIVE)

    def root(self) -> "Scalars":
        return self._result(op.ROOT)

    def inner(self, other: "Scalars") -> "Scalars":
        """The sum of conj(self[k]) other[k]."""
        return self._result(op.INNER, other)

    def set(self, other: "Scalars | None") -> None:
        """None stands for zeros."""
        self.program.append(op.SUM, self, other, count=self.count)


class Combination(NamedTuple):
    """A vector, plus or minus some others times their factors. Either part may be missing."""

    base: "Vectors | None" = None
    vectors: "Vectors | None" = None
    factors: Scalars | None = None
    operation: int = op.ADD


class Vectors(_Numbered):
    def __mul__(self, factors: Scalars) -> Combination:
        """The sum of each vector times its factor."""
        return Combination(None, self, factors)

    def __add__(self, terms: Combination) -> Combination:
        return terms._replace(base=self)

    def __sub__(self, terms: Combination) -> Combination:
        return terms._replace(base=self, operation=op.SUBTRACT)

    def set(self, value: "Combination | Vectors | None") -> None:
        """None stands for zeros."""
        own = value if isinstance(value, Combination) else Combination(value)
        count = own.vectors.count if own.vectors else 0
        self.program.append(own.operation, self, *own[:3], count=count)


class Section(list[int]):
    """The first pass of some that run together, and the end of them."""


class Program:
    """Its vectors start with no values, and its scalars as zeros."""

    def __init__(self) -> None:
        self.vector_count, self.scalar_count = 0, op.HISTORY + op.MOST_STEPS
        self._code, self._passes = list[tuple[int, ...]](), list[list[int]]()
        self._stage = op.END  # What the open pass takes next; nothing, if this is END.

    def vectors(self, count: int = 1) -> Vectors:
        self.vector_count += count
        return Vectors(self, self.vector_count - count, count)

    def scalars(self, count: int = 1) -> Scalars:
        self.scalar_count += count
        return Scalars(self, self.scalar_count - count, count)

    def _open(self, source: int = ABSENT, target: int = ABSENT) -> None:
        self._passes.append([source, target, *[len(self._code)] * 4])
        self._stage = op.UPDATES

    def append(self, operation: int, *operands: _Numbered | None, count: int = 1) -> None:
        """Add an instruction with this target, a, b and c; to the open pass, if it can take it."""
        stage = op.UPDATES + (operation >= op.DOT) + (operation > op.DOT)
        is_late = operation == op.MULTIPLY and self._stage == stage and self._has_updates()
        if stage < self._stage or is_late:
            self._open()
        numbers = [own.first if own else ABSENT for own in operands] + [ABSENT] * 4
        self._code.append((operation, *numbers[:4], count))
        self._passes[-1][stage + 1 :], self._stage = [len(self._code)] * (op.END - stage), stage

    def _has_updates(self) -> bool:
        return self._passes[-1][op.UPDATES] < len(self._code)

    @contextmanager
    def section(self) -> Iterator[Section]:
        section = Section([len(self._passes)])
        yield section
        section.append(len(self._passes))
        self._stage = op.END

    def precondition(self, target: Vectors, source: Vectors) -> None:
        """target = M source"""
        self._open(source.first, target.first)

    def multiply(self, target: Vectors, source: Vectors) -> None:
        """target = A source. No update may change the source before the next dot product."""
        self.append(op.MULTIPLY, target, source)

    def times(self, target: Vectors, first: Vectors, second: Vectors) -> None:
        self.append(op.TIMES, target, first, second)

    def dot(
        self,
        first: Vectors,
        second: Vectors,
        weights: Vectors | None = None,
        out: Scalars | None = None,
    ) -> Scalars:
        """That of each of the first vectors with the second."""
        result = out or self.scalars(first.count)
        self.append(op.DOT, result, first, second, weights, count=first.count)
        return result

    def one(self) -> Scalars:
        self.append(op.UNIT, result := self.scalars())
        return result

    def require_positive(self, scalar: Scalars) -> None:
        self.append(op.REQUIRE, None, scalar)

    def report(self, residual: Scalars) -> None:
        """End a step. A machine that halts here can go on with the next."""
        self.append(op.REPORT, None, residual)

    def finished(self) -> "Code":
        """With an instruction for each single dot product."""
        code, passes = np.array(self._code, np.int32), np.array(self._passes, np.int32)
        copies = np.where(code[:, op.OPERATION] == op.DOT, code[:, op.COUNT], 1)
        starts, code = np.r_[0, copies.cumsum()], code.repeat(copies, axis=0)
        code[:, [op.TARGET, op.A]] += (np.arange(len(code)) - starts[:-1].repeat(copies))[:, None]
        passes[:, op.UPDATES :] = starts[passes[:, op.UPDATES :]]
        most_dots = int((passes[:, op.SCALARS] - passes[:, op.DOTS]).max())
        return Code(passes, code, self.vector_count, self.scalar_count, most_dots)


@dataclass(frozen=True, eq=False)
class Code:
    """A finished program, and the room that a machine needs for it."""

    passes: HostArray
    instructions: HostArray
    vectors: int
    scalars: int
    most_dots: int  # In one pass.
