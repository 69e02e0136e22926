"""trisolve as each rank's block-Jacobi solve under PETSc, with one GPU a rank if there are GPUs.

    mpiexec -n 2 python examples/petsc_block_jacobi.py

It needs petsc4py. PETSc owns everything that is distributed; trisolve sees one rank's block.
"""

import sys
from importlib.util import find_spec

import scipy.sparse as sp
from petsc4py import PETSc

import trisolve

SIDE, RTOL = 200, 1e-8
world = PETSc.COMM_WORLD


def own_device():
    """Consecutive ranks take a node's GPUs in turn."""
    if not find_spec("cupy"):
        return "cpu"
    import cupy

    try:
        number = world.rank % cupy.cuda.runtime.getDeviceCount()
    except RuntimeError:  # There is no driver, or no GPU.
        return "cpu"
    cupy.cuda.Device(number).use()  # Or every rank would take memory on GPU 0 as well.
    return f"cuda:{number}"


class BlockJacobi:
    """A Python preconditioner for PETSc: IC(0) of the rank's diagonal block."""

    def setUp(self, pc):
        block = pc.getOperators()[1].getDiagonalBlock()
        matrix = sp.csr_array(block.getValuesCSR()[::-1], shape=block.getSize())
        self.M = trisolve.ic0(matrix, device=own_device())

    def apply(self, pc, x, y):
        y.array[:] = self.M @ x.array_r


layout = PETSc.Vec().createMPI(SIDE**2)
first, last = layout.getOwnershipRange()
line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(SIDE, SIDE))
rows = sp.kronsum(line, line, format="csr")[first:last]  # A real program assembles only these.
A = PETSc.Mat().createAIJ([layout.getSizes()] * 2, csr=(rows.indptr, rows.indices, rows.data))
x, b = A.createVecs()
b.set(1)

ksp = PETSc.KSP().create()
ksp.setOperators(A)
ksp.setType("cg")
ksp.setNormType(PETSc.KSP.NormType.UNPRECONDITIONED)
ksp.setTolerances(rtol=RTOL)
ksp.pc.setType("python")
ksp.pc.setPythonContext(BlockJacobi())
ksp.solve(b, x)

residual = (b - A * x).norm() / b.norm()
PETSc.Sys.Print(
    f"{world.size} ranks, the first on {own_device()}: "
    f"{ksp.its} iterations, relative residual {residual:.1e}"
)
sys.exit(0 if residual <= 2 * RTOL else "The solve did not converge.")
