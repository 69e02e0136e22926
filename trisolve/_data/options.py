"""The keyword options that every solver shares, checked once."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from .._types import DType
from .formats import FLOAT64, Route, as_format, component, own_format, route

Choice = TypeVar("Choice")


def as_flag(value: object, name: str) -> bool:
    """A truth value. A string such as "upper" would count as true, so it is refused."""
    if isinstance(value, Integral | np.bool_):
        return bool(value)
    raise TypeError(f"{name}={value!r} is not a truth value; pass True or False")


def as_count(value: object, name: str) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0:
        return int(value)
    raise ValueError(f"{name}={value!r} is not a count; pass a whole number from 1 up")


def as_tolerance(rtol: object) -> float:
    if isinstance(rtol, Real) and float(rtol) >= 0:
        return float(rtol)
    raise ValueError(f"rtol={rtol!r} is not a tolerance; pass a number from 0 up")


def chosen(choices: Mapping[str, Choice], value: object, name: str) -> Choice:
    if not isinstance(value, str) or value not in choices:
        *others, last = map(repr, choices)
        raise ValueError(f"{name}={value!r} is not known; use {', '.join(others)} or {last}")
    return choices[value]


def check_callback(callback: object) -> None:
    if not (callback is None or callable(callback)):
        raise TypeError(
            f"callback is a {type(callback).__name__}, which cannot be called; pass a function "
            "that takes x, such as a list's append"
        )


def as_device(device: object) -> str | None:
    if device is None or (
        isinstance(device, str) and re.fullmatch("cpu|auto|cuda(:[0-9]+)?", device)
    ):
        return device
    raise ValueError(f"device={device!r} is not known; use 'cpu', 'cuda', 'cuda:N', 'auto' or None")


def check_formats(matrix: DType, *formats: DType | None) -> None:
    """Refuse a precision or a storage that a matrix of this dtype cannot have."""
    if matrix.kind == "c" and any(d is not None and d.itemsize == 2 for d in formats):
        raise ValueError(
            "a complex matrix cannot be solved in a 16-bit format; "
            "use 'float32' or 'float64' for precision and storage"
        )


@dataclass(frozen=True)
class Options:
    precision: DType | None
    storage: DType | None
    scale: bool
    device: str | None
    threads: int | None

    @classmethod
    def checked(
        cls,
        precision: DTypeLike | None,
        storage: DTypeLike | None,
        scale: bool,
        device: str | None,
        threads: int | None,
    ) -> "Options":
        return cls(
            None if precision is None else as_format(precision, "precision"),
            None if storage is None else as_format(storage, "storage"),
            as_flag(scale, "scale"),
            as_device(device),
            None if threads is None else as_count(threads, "threads"),
        )

    @property
    def may_normalise(self) -> bool:
        """Whether a b that is wider than x has its columns scaled."""
        return self.scale and self.precision not in (None, FLOAT64)

    def storage_for(self, matrix: DType) -> DType:
        """The format in which a matrix of this dtype is kept."""
        storage, precision = self.storage, self.precision
        check_formats(matrix, storage, precision)
        if storage is None:
            return own_format(matrix) if precision is None else precision
        return storage

    def keeps(self, values: DType) -> bool:
        """Whether values of this dtype are stored as they are, with no rounding or scaling."""
        return self.storage_for(values) == component(values) and not self.may_normalise

    def route(self, matrix: DType, b: DType) -> Route:
        return route(matrix, self.storage_for(matrix), self.precision, b, self.scale)
