"""The two products with a pattern's entries: the counterpart of ``products.cu``.

Each overwrites ``result``. Arrays have a row for each item of a batch. Vectors are row-major with
``k`` columns, None standing for one. Sums are in the dtype of ``like``, and are rounded once.
"""

from ..._types import Array
from .intrinsics import word
from .jit import kernel
from .lanes import (
    COLUMNS,
    constant,
    load,
    load_columns,
    minus_product,
    plus_lanes,
    publish_columns,
    zero_columns,
)


@kernel
def sample(
    rows: Array,
    columns: Array,
    left: Array,
    right: Array,
    result: Array,
    like: Array,
    k: int | None,
    first: int,
    stop: int,
) -> None:
    """result[e] = -sum_j left[rows[e], j] right[columns[e], j], or 0 where rows[e] is negative."""
    width = 1 if k is None else k
    for item in range(len(result)):
        own_left, own_right, own = left[item], right[item], result[item]
        for at in range(first, stop):
            row, other, totals = word(rows, at), word(columns, at), zero_columns(like, k)
            if row >= 0:
                for column in range(0, width, COLUMNS):
                    live = None if k is None else width - column
                    factors = load_columns(own_left, row * width + column, like, live)
                    found = load_columns(own_right, other * width + column, like, live)
                    totals = minus_product(totals, factors, found)
            publish_columns(own, at, plus_lanes(constant(like, 0, 1), totals), None)


@kernel
def multiply(
    starts: Array,
    offsets: Array,
    others: Array,
    values: Array,
    x: Array,
    result: Array,
    like: Array,
    k: int | None,
    first: int,
    stop: int,
) -> None:
    """result[i] = -sum_e values[offsets[e]] x[others[e]], for e from starts[i] to starts[i + 1].

    A negative offset stands for a value of one.
    """
    width, one = 1 if k is None else k, constant(like, 1, 1)
    for item in range(len(result)):
        own_values, own_x, own = values[item], x[item], result[item]
        for row in range(first, stop):
            for column in range(0, width, COLUMNS):
                live, totals = None if k is None else width - column, zero_columns(like, k)
                for at in range(word(starts, row), word(starts, row + 1)):
                    offset = word(offsets, at)
                    value = one if offset < 0 else load(own_values, offset, like, 1)
                    found = load_columns(own_x, word(others, at) * width + column, like, live)
                    totals = minus_product(totals, value, found)
                publish_columns(own, row * width + column, totals, live)
