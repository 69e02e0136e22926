"""PETSc's ICC and ILU with levels of fill, on one process and in any order of the unknowns."""

import ctypes

import cases
import scipy.sparse as sp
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


def _matrix(A):
    return PETSc.Mat().createAIJ(A.shape, csr=(A.indptr, A.indices, A.data))


class Preconditioner(LinearOperator):
    """Of A + shift diag(A), with no further shift. ``order`` is None or a permutation."""

    def __init__(self, A, cholesky, fill, order, shift=0):
        super().__init__(A.dtype, A.shape)
        A, _given[:] = cases.with_stored_diagonal(A), [order]
        self._matrix = _matrix(A)
        shifted = _matrix(A + shift * sp.diags_array(A.diagonal())) if shift else self._matrix
        self._pc = PETSc.PC().create()
        self._pc.setOperators(self._matrix, shifted)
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

    def solver(self, method, rtol, restart, most):
        """PETSc's own loop with these factors: b -> x and its steps. It stops by the 2-norm."""
        ksp = PETSc.KSP().create()
        ksp.setPC(self._pc)
        ksp.setType(method)
        ksp.setGMRESRestart(restart)
        ksp.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
        ksp.setTolerances(rtol=rtol, atol=0, max_it=most)
        ksp.setUp()

        def solve(b):
            self._b.array[:] = b
            ksp.solve(self._b, self._x)
            return self._x.array.copy(), ksp.getIterationNumber()

        return solve

    def _matvec(self, b):
        self._b.array[:] = b
        self.apply_again()
        return self._x.array.copy()
