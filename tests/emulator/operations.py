"""CuPy's own array operations, for ``refine`` and one benchmark: the emulator cannot run them.

Real CuPy checks the operands, compiles its kernel and allocates the result. NumPy then fills that
in. A sparse product would need cuSPARSE, so SciPy does all of it.
"""

import ctypes
import sys

import numpy as np
import scipy.sparse as sp

CALLERS = "trisolve._refine", "gpu_cg"
METHODS = "add", "sub", "isub", "mul", "rmul", "truediv", "gt", "lt", "or", "abs"


def supply(cupy, device):
    from cupyx.scipy.sparse import csr_matrix

    # CUB is linked to a CUDA runtime of its own.
    cupy._core.set_routine_accelerators([])
    cupy._core.set_reduction_accelerators([])

    def seen(value):
        """NumPy's view of the same memory."""
        if isinstance(value, list):
            return [*map(seen, value)]
        if not isinstance(value, cupy.ndarray):
            return value
        assert value.flags.c_contiguous
        assert value.device.id == device.getDevice()
        memory = (ctypes.c_char * value.nbytes).from_address(value.data.ptr)
        return np.frombuffer(memory, value.dtype).reshape(value.shape)

    def replace(owner, name, stand_in):
        real = getattr(owner, name)

        def operation(*arguments, **keywords):
            if not sys._getframe(1).f_globals["__name__"].startswith(CALLERS):
                return real(*arguments, **keywords)
            return stand_in(real, *arguments, **keywords)

        setattr(owner, name, operation)

    def computed_by(counterpart):
        def stand_in(real, *arguments, **keywords):
            with device.skipping_own_kernels():
                result = real(*arguments, **keywords)
            values = counterpart(*map(seen, arguments), **keywords)
            assert (result.shape, result.dtype) == (values.shape, values.dtype)
            seen(result)[...] = values
            return result

        return stand_in

    def product(_, A, x):
        assert (type(x), x.shape, x.dtype) == (cupy.ndarray, A.shape[1:], A.dtype)
        result, arrays = cupy.empty(A.shape[0], A.dtype), seen([A.data, A.indices, A.indptr])
        seen(result)[...] = sp.csr_array(tuple(arrays), A.shape) @ seen(x)
        return result

    for name in *(f"__{name}__" for name in METHODS), "max":
        replace(cupy.ndarray, name, computed_by(getattr(np.ndarray, name)))
    for name in "vdot", "stack":
        replace(cupy, name, computed_by(getattr(np, name)))
    replace(csr_matrix, "__matmul__", product)
