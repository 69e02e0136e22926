"""The helper threads of the CPU back end, and how many of them pay."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import numpy as np

from ...kernels.cpu.float_mode import MODE_WORDS, copy_mode

MAX_THREADS = 256
WORK_PER_THREAD = 500_000  # Entries: about half a millisecond, against a tenth for waking a thread.
_HAS_AFFINITY = hasattr(os, "sched_getaffinity")


def usable_cores() -> int:
    """Those of the calling thread's affinity, up to ``OMP_NUM_THREADS``."""
    cores = len(os.sched_getaffinity(0)) if _HAS_AFFINITY else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(limit) or cores) if limit.isdecimal() else cores


def threads_that_pay(entries: int, parallelism: float = MAX_THREADS) -> int:
    """With cores to spare, for so much work, which is ``parallelism`` times its critical path."""
    off_the_path = int(entries - entries / parallelism)
    return max(min(off_the_path // WORK_PER_THREAD, int(parallelism + 0.25)), 1)


def threads_for(entries: int) -> int:
    """The threads that pay, here and now, for so much independent work."""
    wanted = threads_that_pay(entries)
    return min(wanted, usable_cores()) if wanted > 1 else 1


class _Job:
    """One call of ``share``. Each helper that joins takes one of its seats."""

    def __init__(self, work: Callable[[], None], helpers: int) -> None:
        self._helpers, self._seats = helpers, [work] * helpers
        self._cores = os.sched_getaffinity(0) if _HAS_AFFINITY else None
        self._mode = np.empty(MODE_WORDS, np.int64)
        copy_mode(self._mode, False)
        self._outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def join(self) -> None:
        try:
            work = self._seats.pop()
        except IndexError:
            return
        outcome = None
        try:
            if self._cores:
                with suppress(OSError):
                    os.sched_setaffinity(0, self._cores)
            copy_mode(self._mode, True)
            work()
        except BaseException as error:
            outcome = error
        del work  # It holds the caller's arrays.
        self._outcomes.put(outcome)

    def close(self) -> None:
        """Turn late helpers away, wait for the others, and raise what they raised."""
        joined = self._helpers
        with suppress(IndexError):
            while True:
                self._seats.pop()
                joined -= 1
        for error in filter(None, [self._outcomes.get() for _ in range(joined)]):
            raise error


class _Pool:
    """As many helpers as one call has asked for, so many callers do not multiply them.

    An idle helper is blocked on the queue. The standard library's pool takes twice as long to hand
    work over.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._size, self._growing = 0, threading.Lock()

    def _serve(self) -> None:
        while True:
            self._jobs.get().join()

    def offer(self, job: _Job, helpers: int) -> None:
        if self._size < helpers:
            # No thread may be left to start, or the interpreter may be exiting.
            with self._growing, suppress(RuntimeError):
                while self._size < helpers:
                    threading.Thread(target=self._serve, name="trisolve", daemon=True).start()
                    self._size += 1
        for _ in range(min(helpers, self._size)):
            self._jobs.put(job)


_pool = _Pool()
if hasattr(os, "register_at_fork"):  # A forked child inherits the pool but not its threads.
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def share(work: Callable[[], None], threads: int) -> None:
    """Call ``work`` here and on up to ``threads - 1`` helpers, and wait for those that started.

    ``work`` takes tickets until none is left, so the caller alone is enough to finish it. Helpers
    take on the caller's affinity and floating-point mode, on which the bits depend.
    """
    if sys.is_finalizing():  # No helper runs any more, and starting one may never return.
        work()
        return
    helpers = min(threads, MAX_THREADS) - 1
    job = _Job(work, helpers)
    try:
        _pool.offer(job, helpers)
        work()
    finally:
        job.close()


def in_ranges(work: Callable[[int, int], Any], count: int, threads: int) -> list[Any]:
    """The results of ``work(first, stop)`` on ranges that cover ``count`` items, one a thread."""
    if threads == 1:
        return [work(0, count)]
    size = -(-count // threads)
    firsts, results = iter(range(0, count, size)), []

    def take_ranges() -> None:
        for first in firsts:
            results.append(work(first, min(first + size, count)))

    share(take_ranges, -(-count // size))
    return results
