"""The sizes of the rows and the columns of scaled CSR."""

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
