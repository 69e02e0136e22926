"""The sizes of the rows and the columns of scaled CSR, and the norms of a backward error."""

from numpy import uint64 as at_

from ..._types import Array
from .intrinsics import keep_loops_scalar, word
from .jit import kernel


@kernel
def measure(
    matrix: tuple[Array, Array, Array], scales: tuple[Array, Array], adds: bool, norms: Array
) -> None:
    """The largest entry, or the sum, of each row and each column of diag(r) |A| diag(c).

    ``norms`` has a row for either, and starts as zeros.
    """
    keep_loops_scalar()
    (indptr, indices, values), (r, c), across, down = matrix, scales, norms[0], norms[1]
    for row in range(r.size):
        own = 0.0
        for at in range(word(indptr, row), word(indptr, row + 1)):
            column = at_(word(indices, at))
            size = abs(values[at_(at)]) * c[column] * r[row]
            own = own + size if adds else max(own, size)
            down[column] = down[column] + size if adds else max(down[column], size)
        across[row] = own


@kernel
def find_largest(matrix: tuple[Array, Array, Array], x: Array, b: Array, norms: Array) -> None:
    """For each column, the infinity norms of b - A x, A, x and b; and a NaN unless all is finite.

    ``norms`` has a row for each column, and starts as zeros.
    """
    keep_loops_scalar()
    indptr, indices, values = matrix
    for row in range(len(x)):
        for j in range(len(norms)):
            total, size, own = 0.0, 0.0, norms[j]
            for at in range(word(indptr, row), word(indptr, row + 1)):
                total += values[at_(at)] * x[at_(word(indices, at)), at_(j)]
                size += abs(values[at_(at)])
            residual, solved = abs(b[at_(row), at_(j)] - total), abs(x[at_(row), at_(j)])
            own[0], own[1] = max(own[0], residual), max(own[1], size)
            own[2], own[3] = max(own[2], solved), max(own[3], abs(b[at_(row), at_(j)]))
            own[4] += 0 * (residual + solved)
