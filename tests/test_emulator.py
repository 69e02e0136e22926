"""The emulated device refuses what a real one would get wrong in silence."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from trisolve._backends.cuda.source import COMPILE_OPTIONS, read

pytestmark = pytest.mark.cuda_tools


def launch(body, *arguments, bounds=64):
    import cupy

    x = cupy.empty(64, np.uint64)
    x.set(np.full(64, 2**64 - 1, np.uint64))
    head = f'extern "C" __global__ void __launch_bounds__({bounds}) probe(u64 *x, i64 n)'
    code = f"{read('ptx.cuh')} {head} {{ {body} }}"
    kernel = cupy.RawModule(code=code, options=COMPILE_OPTIONS).get_function("probe").kernel
    kernel((1,), (64,), (x, *arguments))
    return x.get()


def test_a_sound_kernel_runs(emulated):
    x = launch("x[threadIdx.x] = n + __shfl_xor_sync(~0u, threadIdx.x, 1);", 10)
    assert x.tolist() == [10 + (thread ^ 1) for thread in range(64)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[threadIdx.x + n] = 0;", "out of bounds"),
        ("x[0] = (&shared_memory<u64>())[n];", "out of bounds"),
        ("*(u32 *)((char *)x + n) = 0;", "misaligned"),
        ("for (u64 word = ~0ull; word == ~0ull;) load_relaxed(x, word);", "deadlock"),
        ("if (threadIdx.x) __syncthreads();", "barrier"),
        ("if (threadIdx.x) x[0] = __shfl_xor_sync(~0u, 1, 1);", "warp"),
        ("x[0] = __shfl_sync(~0u, 1, n + 31);", "leaves the warp"),
        ("x[0] = __ballot_sync(1, 1);", "whole warp"),
    ],
)
def test_a_broken_kernel_is_stopped(emulated, body, message):
    from emulator import KernelError

    with pytest.raises(KernelError, match=message):
        launch(body, 1)


def test_a_block_may_not_pass_the_launch_bounds(emulated):
    from emulator import KernelError

    with pytest.raises(KernelError, match="launch bounds"):
        launch("x[0] = n;", 1, bounds=32)


@pytest.mark.parametrize("arguments", [(), (np.int32(1),), (1.0,), (True,), (1, 2)])
def test_arguments_are_checked_against_the_signature(emulated, arguments):
    from emulator import KernelError

    with pytest.raises(KernelError, match="argument"):
        launch("x[0] = n;", *arguments)


def test_cupys_own_kernels_are_refused(emulated):
    import cupy
    from emulator import KernelError

    with pytest.raises(KernelError, match="CuPy's own"):
        cupy.empty(4) + 1


def test_threads_can_build_the_same_library_on_a_cold_cache(tmp_path, monkeypatch):
    from emulator import compiler

    monkeypatch.setattr(compiler, "CACHE", tmp_path)
    sources = ['extern "C" int seven() { return 7; }'] * 8
    with ThreadPoolExecutor(8) as pool:
        assert [built.seven() for built in pool.map(compiler.library, sources)] == [7] * 8
    assert len(list(tmp_path.iterdir())) == 1
