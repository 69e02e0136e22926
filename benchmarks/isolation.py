"""Running a measurement in a process of its own, so that a hang or a crash costs only itself."""

import faulthandler
import multiprocessing
import sys
import time
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).resolve().parents[1]  # This checkout.


def _child(pipe, work, arguments):
    work(pipe.send, *arguments)


def isolated(start_method, seconds, work, *arguments):
    """Yield what ``work(emit, *arguments)`` emits; then a "timed_out" or "crashed", if it did."""
    context = multiprocessing.get_context(start_method)
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(writer, work, arguments))
    deadline = time.monotonic() + seconds
    child.start()
    writer.close()
    try:
        while reader.poll(max(deadline - time.monotonic(), 0)):
            yield reader.recv()
        yield {"timed_out": f"at the limit of {seconds:.3g} s"}
    except EOFError:
        child.join(10)
        if child.exitcode:
            yield {"crashed": f"with exit code {child.exitcode}"}
    finally:
        child.kill()
        child.join(10)


def emulate(checkout=HERE):
    """Put this process on a checkout's stand-ins for cuSPARSE and a GPU, and return the GPU."""
    sys.path.insert(0, str(checkout / "tests"))
    import cusparse_peer
    import emulator

    cusparse_peer.library = emulator.cusparse
    return emulator.install()


@contextmanager
def watched(seconds):
    """Crash with a traceback if this takes longer: a hang is a fault, and a slow host is none."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
