"""Timing with CUDA events, and what a GPU can do at best: its bandwidth and its sentinel hops."""

import gc
from functools import cache, partial
from pathlib import Path

import cupy
import numpy as np

from trisolve._backends.cuda.planner.layout import THREADS, WARPS
from trisolve._backends.cuda.source import COMPILE_OPTIONS, prelude

FEWEST = 5  # Times in any median.
LONG_CALL_MS = 250  # Calls are repeated for about so long, if that is more often.
MOST_HOPS = 4096


def overwrite(target, array):
    target.set(np.asarray(array, order="C" if target.flags.c_contiguous else "F"))


def timed(call, before=None):
    """Milliseconds between two events around a call, and its result. The collector is off.

    ``before`` queues other work, during which the host gets ahead, so that its time is left out.
    """
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    cupy.cuda.get_current_stream().synchronize()
    gc.disable()
    try:
        if before:
            before()
        start.record()
        result = call()
        end.record()
        end.synchronize()
    finally:
        gc.enable()
    return cupy.cuda.get_elapsed_time(start, end), result


def _repeats(first_ms, most):
    return int(min(most, LONG_CALL_MS // max(first_ms, 1e-3)))


def median_ms(call, most=FEWEST, before=None):
    """Of FEWEST to ``most`` calls, one at a time, after at least one that was not timed."""
    repeats = max(_repeats(timed(call, before)[0], most), FEWEST)
    return float(np.median([timed(call, before)[0] for _ in range(repeats)]))


def back_to_back_ms(call, most, single_ms):
    """For each of up to ``most`` calls that do not wait for each other, as in an iteration."""
    if (repeats := _repeats(single_ms * FEWEST, most)) < 2:
        return single_ms

    def run():
        for _ in range(repeats):
            call()

    return median_ms(run) / repeats


@cache
def _relay():
    hops = Path(__file__).with_name("hops.cu").read_text()
    code = f"{prelude()}\nconstexpr int MOST_HOPS = {MOST_HOPS};\n{hops}"
    return cupy.RawModule(code=code, options=COMPILE_OPTIONS).get_function("relay").kernel


def hop(count, through_global=True, crowded=False):
    """Queue so many hops, up to MOST_HOPS. They keep a GPU busy and leave its caches as they are.

    Two warps take turns, unless it is ``crowded`` with waiting warps, as in a solve: a block on
    each processor, or for hops through shared memory the two blocks that a processor holds.
    """
    far, processors = None, cupy.cuda.Device().attributes["MultiProcessorCount"]
    if through_global:
        far = cupy.empty(MOST_HOPS, np.float64)
        far.data.memset_async(0xFF, far.nbytes)
        blocks, warps = (processors, WARPS) if crowded else (2, 1)
    else:
        blocks, warps = (2 * processors, WARPS) if crowded else (1, 2)
    _relay()((blocks,), (THREADS,), (far, count, warps))


def _hop_ns(hops, repeats, *how):
    hop(hops, *how)
    # The difference leaves out the launch and the fill.
    long, short = (median_ms(partial(hop, count, *how), repeats) for count in (hops, 0))
    return 1e6 * (long - short) / hops


def describe(toy):
    size, hops, repeats = (2**16, 64, 2) if toy else (2**30, MOST_HOPS, 50)
    source, target = (cupy.empty(size, np.uint8) for _ in range(2))
    copy = partial(target.data.copy_from_device_async, source.data, size)
    copy()
    hop_ns = partial(_hop_ns, hops, repeats)
    return {
        "device": cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode(),
        "cupy": cupy.__version__,
        "cuda": cupy.cuda.runtime.runtimeGetVersion(),
        "processors": cupy.cuda.Device().attributes["MultiProcessorCount"],
        "copy_gb_s": 2 * size / median_ms(copy, repeats) / 1e6,
        "shared_hop_ns": {"crowded": hop_ns(False, True), "quiet": hop_ns(False, False)},
        "global_hop_ns": {"crowded": hop_ns(True, True), "quiet": hop_ns(True, False)},
    }
