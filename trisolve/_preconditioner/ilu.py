"""Incomplete LU: L U = A on the pattern, with a unit L."""

from .._data.formats import component
from ..kernels.cpu import incomplete
from .breakdown import BreakdownError
from .numeric import Result, Task, kernel_arguments, out_of_range


def ilu(task: Task) -> Result:
    first, last = kernel_arguments(task)
    row, finite = incomplete.lu(*first, *last)
    if row < 0:
        return Result(*first[3])
    row, precision = task.listing.row(row), task.recipe.precision
    if not finite:
        raise out_of_range(row, component(task.values.dtype) if precision is None else precision)
    raise BreakdownError(f"ILU({task.recipe.fill}) meets a zero pivot in row {row}")
