"""Running a measurement in a process of its own, so that a hang or a crash costs only itself."""

import multiprocessing
import time


def _child(pipe, work, arguments):
    work(pipe.send, *arguments)


def isolated(start_method, seconds, work, *arguments):
    """Yield what ``work(emit, *arguments)`` emits in time; then {"stopped": why} if it failed."""
    context = multiprocessing.get_context(start_method)
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(writer, work, arguments))
    deadline = time.monotonic() + seconds
    child.start()
    writer.close()
    try:
        while reader.poll(max(deadline - time.monotonic(), 0)):
            yield reader.recv()
        yield {"stopped": f"at the limit of {seconds:.3g} s"}
    except EOFError:
        child.join(10)
        if child.exitcode:
            yield {"stopped": f"with exit code {child.exitcode}"}
    finally:
        child.kill()
        child.join(10)
