"""Timing with CUDA events, and what a GPU can do at best: its bandwidth and its sentinel hops."""

from functools import partial
from pathlib import Path

import cupy
import numpy as np

from trisolve._backends.cuda.source import COMPILE_OPTIONS, HEADERS, read

LONG_CALL_MS = 500  # Beyond this, one call is measurement enough.


def upload(array, order="C"):
    result = cupy.empty(array.shape, array.dtype, order)
    result.set(np.asarray(array, order=order))
    return result


def timed(call):
    """Milliseconds between two events around a call, and its result."""
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    cupy.cuda.get_current_stream().synchronize()
    start.record()
    result = call()
    end.record()
    end.synchronize()
    return cupy.cuda.get_elapsed_time(start, end), result


def median_ms(call, most):
    """Of up to ``most`` calls, after at least one that was not timed."""
    first, _ = timed(call)
    repeats = int(min(most, LONG_CALL_MS // max(first, 1e-3)))
    return float(np.median([timed(call)[0] for _ in range(repeats)] or first))


def _hop_ns(kernel, hops, through_global, repeats):
    def run(count):
        far = cupy.empty(hops, np.float64) if through_global else None
        if through_global:
            far.data.memset_async(0xFF, far.nbytes)
        grid, block = ((2,), (32,)) if through_global else ((1,), (64,))
        kernel(grid, block, (far, count, hops), shared_mem=8 * hops)

    run(hops)
    # The difference leaves out the launch and the fill.
    long, short = (median_ms(partial(run, count), repeats) for count in (hops, 0))
    return 1e6 * (long - short) / hops


def describe(toy):
    size, hops, repeats = (2**16, 512, 3) if toy else (2**30, 4096, 50)
    source, target = (cupy.empty(size, np.uint8) for _ in range(2))
    copy = partial(target.data.copy_from_device_async, source.data, size)
    copy()
    code = "\n".join([*map(read, HEADERS), Path(__file__).with_name("hops.cu").read_text()])
    kernel = cupy.RawModule(code=code, options=COMPILE_OPTIONS).get_function("ping_pong")
    return {
        "device": cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode(),
        "cupy": cupy.__version__,
        "cuda": cupy.cuda.runtime.runtimeGetVersion(),
        "copy_gb_s": 2 * size / median_ms(copy, repeats) / 1e6,
        "shared_hop_ns": _hop_ns(kernel, hops, False, repeats),
        "global_hop_ns": _hop_ns(kernel, hops, True, repeats),
    }
