"""PETSc's ICC and ILU with levels of fill, on one process and in any order of the unknowns."""

import ctypes

import cases
from petsc4py import PETSc
from scipy.sparse.linalg import LinearOperator

_given = []  # The order for the factorisation that is being set up.


@ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.POINTER(ctypes.c_void_p)] * 2)
def _ordering(matrix, name, rows, columns):
    """petsc4py passes no permutation to a factorisation, but PETSc takes new orderings."""
    for result in rows, columns:
        indices = PETSc.IS().createGeneral(_given[0].astype(PETSc.IntType), PETSc.COMM_SELF)
        indices.incRef()
        result[0] = indices.handle
    return 0


ctypes.CDLL(PETSc.__file__).MatOrderingRegister(b"given", _ordering)


class Preconditioner(LinearOperator):
    """It never shifts. ``order`` is None or a permutation."""

    def __init__(self, A, cholesky, fill, order):
        super().__init__(A.dtype, A.shape)
        A, _given[:] = cases.with_stored_diagonal(A), [order]
        self._matrix = PETSc.Mat().createAIJ(A.shape, csr=(A.indptr, A.indices, A.data))
        self._pc = PETSc.PC().create()
        self._pc.setOperators(self._matrix)
        self._pc.setType("icc" if cholesky else "ilu")
        self._pc.setFactorLevels(fill)
        self._pc.setFactorOrdering("natural" if order is None else "given")
        self._pc.setFactorShift(PETSc.Mat.FactorShiftType.NONE)
        self._pc.setUp()
        if self._pc.getFailedReason():
            raise ArithmeticError("PETSc's factorisation broke down")
        self._b, self._x = self._matrix.createVecs()

    def refactorise(self):
        """As for new values that are already in its matrix."""
        self._matrix.stateIncrease()
        self._pc.setUp()

    def apply_again(self):
        """On its own vectors, so that nothing is copied or allocated."""
        self._pc.apply(self._b, self._x)

    def _matvec(self, b):
        self._b.array[:] = b
        self.apply_again()
        return self._x.array.copy()
