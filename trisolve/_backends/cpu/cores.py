"""How many cores the calling thread may keep busy."""

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path


def _in_affinity() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    if sys.platform == "win32":
        own, every, this_process = ctypes.c_size_t(), ctypes.c_size_t(), ctypes.c_void_p(-1)
        ctypes.windll.kernel32.GetProcessAffinityMask(
            this_process, *map(ctypes.byref, (own, every))
        )
        if own.value != every.value:  # A mask that excludes nothing still ends at 64 cores.
            return own.value.bit_count()
    return os.cpu_count() or 1


def _quota_of(group: Path) -> float:
    """In cores, from the files of either version of Linux's control groups."""
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        with suppress(OSError, ValueError):  # "max" and -1 stand for no quota.
            allowed, period = map(int, " ".join((group / n).read_text() for n in names).split())
            if allowed > 0 < period:
                return allowed / period
    return sys.maxsize


@cache
def quota(root: Path = Path("/")) -> int:
    """The whole cores that the processor time of a container, or any control group, amounts to.

    A group's ancestors limit it too. A container sees its own group as the topmost one.
    """
    least: float = sys.maxsize
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                top, own = root / "sys/fs/cgroup" / ("cpu" if controllers else ""), Path(name[1:])
                least = min(least, *(_quota_of(top / group) for group in (own, *own.parents)))
    return max(int(least), 1)


def usable_cores() -> int:
    """Those of the affinity, up to the ``quota`` and ``OMP_NUM_THREADS``."""
    cores = min(_in_affinity(), quota())
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(limit) or cores) if limit.isdecimal() else cores
