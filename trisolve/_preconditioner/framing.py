"""The stages that a frame puts around a preconditioner's two solves."""

from typing import TypeAlias

from .._backends.base import Backend
from .._factor.frame import Frame
from .._solve.stages import Permute, Scale, Stage

Around: TypeAlias = tuple[list[Stage], list[Stage]]  # The stages before the solves, and after.


def permutes(frame: Frame, backend: Backend) -> Around:
    """The stages that take b to the factors' order, and x back from it."""
    if frame.orders is None:
        return [], []
    rows, columns = frame.orders
    into = Permute.of(backend, rows)
    back = into if rows is columns else Permute.of(backend, columns)
    return [into], [back.flipped(transpose=True, conjugate=False)]


def stages_around(frame: Frame, backend: Backend, is_folded: bool) -> Around:
    """All of them. ``is_folded`` says that the plans follow the order themselves."""
    before, after = ([], []) if is_folded else permutes(frame, backend)
    if frame.scales is None:
        return before, after
    rows, columns = frame.scales
    first = Scale.of(backend, rows)
    return [first, *before], [*after, first if rows is columns else Scale.of(backend, columns)]
