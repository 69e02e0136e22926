"""What the manual says of JAX's padding and of PyTorch's checkpoints."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import trisolve

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
SMALL = sp.csr_array([[2.0, 0], [1, 4]])


def test_the_padding_of_jaxs_coo_is_a_duplicate_of_the_first_entry():
    A = pytest.importorskip("jax.experimental.sparse").COO.fromdense(SMALL.toarray(), nse=4)
    gradient = jax.grad(lambda v: trisolve.jax.solve(trisolve.Pattern(A), v, [2, 5]).sum())(A.data)
    assert gradient.tolist() == [-0.375, -0.25, -0.25, -0.375]


def stored(name):
    return pickle.loads((Path(__file__).parents[1] / "pickles" / f"{name}.pickle").read_bytes())


PATTERNS = {
    "plain": lambda: trisolve.Pattern(SMALL),
    "reordered": lambda: stored("version_3_patterns")[0],
    "padded": lambda: stored("version_4_pattern"),
    "no entries": lambda: trisolve.Pattern(sp.csr_array((2, 2)), np.False_, np.True_),
    "NumPy's sizes": lambda: trisolve.Pattern(sp.coo_array(SMALL, shape=np.array([2, 2]))),
    "of a tensor": lambda: trisolve.Pattern(torch.tensor(np.tri(20).T).to_sparse()),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_checkpoint_with_a_pattern_loads_by_default_once_its_class_is_allowed(name):
    P, file = PATTERNS[name](), io.BytesIO()
    values, b = torch.arange(1.0, P.nnz + 1), torch.ones(P.shape[0])
    torch.save({"pattern": P, "values": values}, file)
    with torch.serialization.safe_globals([trisolve.Pattern]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    for function in trisolve.torch.solve, trisolve.torch.matmul:
        assert torch.equal(function(*loaded.values(), b), function(P, values, b))


@pytest.mark.parametrize(
    "change",
    [
        *({name: bytearray(size)} for name in ("rows", "offsets") for size in (0, 5, 8, 24)),
        *({name: junk} for name in ("rows", "columns", "n", "nnz") for junk in (None, "2", 2.5)),
        {"columns": bytearray(b"\xff" * 12)},
        {"offsets": np.arange(3.0)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_damaged_checkpoint_is_refused(change):
    P = trisolve.Pattern(SMALL)
    with pytest.raises(ValueError, match="damaged"):
        P.__setstate__(P.__getstate__() | change)
