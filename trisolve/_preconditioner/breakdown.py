"""The error for a matrix that a method cannot factorise, with a remedy that suits that matrix."""

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from .._data.validation import first_missing

_REGULARISE = "factorise A + s * scipy.sparse.eye_array(n), for a small s > 0"


class BreakdownError(Exception):
    """What a method met, and perhaps an "If ..." that keeps to the method. Users never see it."""

    def __init__(self, fault: str, hint: str | None = None) -> None:
        self.fault, self.hint = fault, hint


def refuse_empty(entries: Any, reads_lower: bool | None = None) -> None:
    """No method copes with a row or a column of zeros. ``entries`` is COO without duplicates."""
    rows, columns = (index[entries.data != 0] for index in entries.coords)
    if reads_lower is not None:
        read = rows >= columns if reads_lower else rows <= columns
        rows = columns = np.concatenate([rows[read], columns[read]])
    for name, indices in ("row", rows), ("column", columns):
        if (empty := first_missing(indices)) < entries.shape[0]:
            raise LinAlgError(f"{name} {empty} of A is empty, so A is singular; {_REGULARISE}")


def explained(error: BreakdownError, ilu0_works: bool, one_triangle: bool) -> LinAlgError:
    advice = f"{error.hint}. Otherwise" if error.hint else "Instead"
    if one_triangle:
        advice += ", with both triangles in A,"
    other = (
        "from_superlu(splu(A)), which pivots and takes CSC in float32 or wider; "
        f"if A is singular, {_REGULARISE}"
    )
    return LinAlgError(f"{error.fault}. {advice} use {'ilu0(A)' if ilu0_works else other}")
