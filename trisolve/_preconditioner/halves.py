"""The two operators that ``Preconditioner.split`` gives."""

from collections.abc import Sequence
from operator import getitem, methodcaller
from typing import Any, NamedTuple

from .._solve.operator import Inverse
from .._solve.stages import Stage

_SPLIT = methodcaller("split")


class _Split(NamedTuple):
    """What unpickles as ``whole.split()``."""

    whole: Inverse

    def __reduce__(self) -> tuple[Any, ...]:
        return _SPLIT, (self.whole,)


class Half(Inverse):
    """The stages of a preconditioner up to its solve with L (index 0), or after that (1)."""

    def __init__(self, whole: Inverse, index: int, stages: Sequence[Stage]) -> None:
        super().__init__(whole.dtype, stages, whole._values)
        self._whole, self._index = whole, index

    def _built_on(self, device: str) -> Inverse:
        return _SPLIT(self._whole.to(device))[self._index]

    def __copy__(self) -> "Half":
        return self  # It is immutable, and only unpickling turns a ``_Split`` into halves.

    def __reduce__(self) -> tuple[Any, ...]:
        # In public names only, so that the pickle outlives this class.
        return getitem, (_Split(self._whole), self._index)
