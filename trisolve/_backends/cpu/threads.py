"""The helper threads of the CPU back end, and how many of them pay."""

import _thread
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from ...kernels.cpu.jit import COMPILER_LOCKS
from .cores import usable_cores
from .float_mode import FloatMode

Result = TypeVar("Result")

MAX_THREADS = 256
WORK_PER_THREAD = 500_000  # Entries: 0.15 to 0.5 ms, against 0.1 ms for waking a thread.
_HAS_AFFINITY = hasattr(os, "sched_getaffinity")


def threads_that_pay(entries: int, parallelism: float = MAX_THREADS) -> int:
    """The threads that pay on idle cores, for work of ``parallelism`` times its critical path."""
    off_the_path = int(entries - entries / parallelism)
    return max(min(off_the_path // WORK_PER_THREAD, int(parallelism + 0.25)), 1)


def threads_for(entries: int) -> int:
    """The threads that pay, here and now, for so much independent work that no plan paces."""
    wanted = threads_that_pay(entries)
    return min(wanted, usable_cores()) if wanted > 1 else 1


class _Abandoned(BaseException):
    """It ends a helper's work for a caller that was interrupted."""


_helping = threading.local()  # In a helper, ``job`` is the last that it took up.


def stop_if_abandoned() -> None:
    """Long work calls this between its parts, since only the main thread gets an interrupt."""
    if (job := getattr(_helping, "job", None)) and job.is_abandoned:
        raise _Abandoned


class _Job:
    """One call of ``share``. A helper holds one of its seats for as long as it works."""

    def __init__(self, work: Callable[[], None], helpers: int) -> None:
        self._work: Callable[[], None] | None = work
        self.seats = [threading.RLock() for _ in range(helpers)]
        self.error: BaseException | None = None
        self.is_abandoned = False
        self._cores = os.sched_getaffinity(0) if _HAS_AFFINITY else None
        self._mode = FloatMode()

    def help(self, seat: int) -> None:
        """Work in the caller's affinity and floating-point mode, unless the job is closed."""
        if self._cores:
            with suppress(OSError):
                os.sched_setaffinity(0, self._cores)
        self._mode.adopt()
        _helping.job = self
        with self.seats[seat]:
            try:
                if work := self._work:
                    work()
            except _Abandoned:
                pass
            except BaseException as error:
                self.error = error
            del work  # It holds the caller's arrays.

    def close(self) -> None:
        """Turn late helpers away, and wait for the others. An interrupted call can be repeated."""
        self._work = None
        for seat in self.seats:
            with seat:
                pass


class _Pool:
    """The helpers: as many as the largest call has asked for, however many callers there are.

    An idle helper is blocked on the queue. The standard library's pool takes twice as long to hand
    work over, and its ``Thread.start`` waits for ever on a thread that dies as it starts. Here a
    helper counts only once it runs.
    """

    def __init__(self) -> None:
        self._seats: SimpleQueue[tuple[_Job, int]] = SimpleQueue()
        self._size, self._counting = 0, threading.Lock()

    def _serve(self, job: _Job, seat: int) -> None:
        """A new thread's life: the job that it was started for, and if it is needed, later ones."""
        with self._counting:
            stays = self._size < len(job.seats)
            self._size += stays
        try:
            job.help(seat)
            while stays:
                job, seat = self._seats.get()
                job.help(seat)
        finally:
            with self._counting:
                self._size -= stays

    def offer(self, job: _Job) -> None:
        running = self._size
        with suppress(RuntimeError, MemoryError):  # No thread may be left to start.
            for seat in range(len(job.seats)):
                if seat < running:
                    self._seats.put((job, seat))
                else:
                    _thread.start_new_thread(self._serve, (job, seat))


_pool = _Pool()
if hasattr(os, "register_at_fork"):  # A forked child inherits the pool but not its threads.
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def _release_compiler() -> None:
    """An interrupt can leave this thread with the compiler's locks, for which a helper may wait."""
    for lock in COMPILER_LOCKS:
        while lock._is_owned():
            lock.release()


def share(work: Callable[[], None], threads: int) -> None:
    """Call ``work`` here and on up to ``threads - 1`` helpers, and wait for those that started.

    ``work`` takes tickets until none is left, so the caller alone is enough to finish it. Once this
    has returned or raised, no helper is at work: an interrupt waits until each has finished, or has
    come to ``stop_if_abandoned``.
    """
    # Either no helper runs any more, or one that needs a kernel would wait for this thread.
    if sys.is_finalizing() or any(lock._is_owned() for lock in COMPILER_LOCKS):
        work()
        return
    job, interrupt = _Job(work, min(threads, MAX_THREADS) - 1), None
    try:
        _pool.offer(job)
        work()
    except BaseException:
        job.is_abandoned = True
        raise
    finally:
        while True:  # Not inside ``close``: an interrupt can also arrive as a function is entered.
            try:
                _release_compiler()
                job.close()
                break
            except BaseException as error:
                interrupt, job.is_abandoned = error, True
        raised, job.error = interrupt or job.error, None  # An idle helper still holds the job.
        if raised:
            raise raised


def together(tasks: Sequence[Callable[[], Result]], threads: int) -> list[Result]:
    """The results of independent tasks, which start in this order; or the first one's error."""
    if (threads := min(threads, len(tasks))) <= 1:
        return [task() for task in tasks]
    # Without the GIL, a shared iterator can give one item to two threads. A deque cannot.
    waiting, context = deque(enumerate(tasks)), copy_context()  # It holds NumPy's error state.
    results: list[Any] = [None] * len(tasks)
    errors: dict[int, Exception] = {}

    def take_tasks() -> None:
        try:
            while True:
                at, task = waiting.popleft()
                try:
                    results[at] = context.copy().run(task)
                except Exception as error:
                    errors[at] = error
                    return
        except IndexError:
            return
        finally:
            waiting.clear()  # After an error or an interrupt, no other task starts.

    try:
        share(take_tasks, threads)
        if errors:
            raise errors[min(errors)]
    finally:
        errors.clear()  # Their tracebacks lead back here, and to the tasks' arrays.
    return results


def in_ranges(work: Callable[[int, int], Result], count: int, threads: int) -> list[Result]:
    """The results of ``work(first, stop)`` on ranges that cover ``count`` items, one a thread."""
    if threads == 1:
        return [work(0, count)]
    size = -(-count // threads)
    ranges = [partial(work, first, min(first + size, count)) for first in range(0, count, size)]
    return together(ranges, threads)
