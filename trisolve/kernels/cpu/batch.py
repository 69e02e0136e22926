"""The CPU solves of a batch: x[i] from b[i] and the values data[which[i]]. Overwrites x.

The arguments are as in ``direct``, with one row of b and x for each item.
"""

from ..._types import Array
from .direct import solve_by_columns, solve_by_rows
from .intrinsics import word
from .jit import kernel
from .lanes import WIDTH, divided, gather, load, minus_product, publish, scatter, words


@kernel
def solve_in_turn(
    by_rows: bool | None,
    by_columns: bool | None,
    indptr: Array,
    indices: Array,
    upper: int | None,
    unit: int,
    check: int,
    regular: int,
    data: Array,
    which: Array,
    b: Array,
    x: Array,
    k: int | None,
) -> bool:
    """One item after another. Of the first two arguments, one is None."""
    clean, width = True, 1 if k is None else k
    for i in range(which.size):
        values = data[word(which, i)]
        if by_rows is not None:
            clean &= solve_by_rows(
                indptr, indices, upper, unit, check, regular, values, b[i], x[i], k, width
            )
        if by_columns is not None:
            clean &= solve_by_columns(
                indptr, indices, upper, unit, check, regular, values, b[i], x[i], k, width
            )
    return clean


@kernel
def solve_across(
    indptr: Array,
    indices: Array,
    upper: int | None,
    unit: int,
    data: Array,
    which: Array,
    b: Array,
    x: Array,
    starts: Array,
    solved: Array,
) -> None:
    """With lanes across the items, for one column and CSR that is known to be a sorted triangle.

    Items do not wait for each other, which hides the latency of x[i - 1] to x[i]. Each has the bits
    that ``solve_by_rows`` gives. The scratch arrays hold 2 WIDTH offsets and WIDTH times one x.
    """
    n, lower = indptr.size - 1, upper is None
    for first in range(0, which.size, WIDTH):
        for lane in range(WIDTH):
            item = min(first + lane, which.size - 1)  # The last group repeats its last item.
            starts[lane], starts[WIDTH + lane] = word(which, item) * data.shape[1], item * n
        matrices, vectors = words(starts, 0, WIDTH), words(starts, WIDTH, WIDTH)
        for turn in range(n):
            row = turn if lower else n - 1 - turn
            begin, end = word(indptr, row), word(indptr, row + 1)
            diagonal = end - 1 if lower else begin
            stored = not unit or (begin < end and word(indices, diagonal) == row)
            totals = gather(b, row, vectors, b)
            for nth in range(end - begin - stored):
                at = begin + nth if lower else end - 1 - nth
                found = load(solved, word(indices, at) * WIDTH, b, WIDTH)
                totals = minus_product(totals, gather(data, at, matrices, b), found)
            if not unit:
                totals = divided(totals, gather(data, diagonal, matrices, b))
            scatter(x, row, vectors, publish(solved, row * WIDTH, totals))
