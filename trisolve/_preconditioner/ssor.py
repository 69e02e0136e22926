"""Symmetric successive over-relaxation, as two triangles."""

import numpy as np

from .._backends.cpu.values import HostValues
from .._data.maps import EntryMap
from .._data.sparsity import Sparsity, rows_of
from .._types import HostArray
from .breakdown import BreakdownError
from .numeric import Result, Task, asymmetry, check_finite


def ssor(task: Task) -> Result:
    """(D + omega L) D^-1 (D + omega U) / (omega (2 - omega)), with |D|^-1/2 given to each side.

    For a positive definite A the factors are then each other's adjoint. Only one is kept, so that
    rounding to ``storage`` cannot part them. The values are in their sparsities' order.
    """
    listing, omega, matrix = task.listing, task.recipe.parameter, task.source.to_scipy()
    check_finite(matrix, None)
    lower, upper = (
        HostValues().gather(task.values, EntryMap(sources), task.values.dtype, lasting=True)
        for sources in listing.sources
    )
    diagonal = lower[listing.lower.diagonal_offsets]
    if (zeros := diagonal == 0).any():
        row = listing.row(int(zeros.argmax()))
        raise BreakdownError(
            f"SSOR divides by the diagonal, and that of row {row} is zero or missing"
        )

    def scale(values: HostArray, sparsity: Sparsity, scales: HostArray) -> None:
        values *= scales
        values[sparsity.diagonal_offsets] /= omega

    left = np.sqrt(omega / (2 - omega)) / np.sqrt(np.abs(diagonal))
    scale(lower, listing.lower, left[listing.lower.indices])
    if (diagonal.real > 0).all() and asymmetry(matrix, np.zeros(len(left)))[0] < 0:
        return Result(lower, None)
    scale(upper, listing.upper, (left * np.sign(diagonal).conj())[rows_of(listing.upper)])
    return Result(lower, upper)
