"""Reporting the steps of a set-up through ``logging``."""

import logging

LONG_WORK = 10**6  # The entries from which a step takes long enough for somebody to wonder.
_log = logging.getLogger("trisolve.setup")


def announce(entries: int, step: str, *arguments: object) -> None:
    """Log that a step on so many entries begins: at INFO if it is long, else at DEBUG."""
    level = logging.INFO if entries >= LONG_WORK else logging.DEBUG
    _log.log(level, f"{step}, {entries:,} entries", *arguments)
