"""Time for deadlines: only that in which this process could run.

A job that is suspended and resumed has not waited meanwhile. The system has no such clock, so
whoever waits reads one of these at least every STEP_SECONDS, and of a far longer gap only the
beginning counts. cpp/support/stopwatch.h does the same for the core.
"""

from __future__ import annotations

import time
from collections.abc import Iterator

STEP_SECONDS = 0.1
_LONGEST_GAP_SECONDS = 0.25


class Stopwatch:
    def __init__(self) -> None:
        self._last_read = time.monotonic()
        self._seconds = 0.0

    def read(self) -> float:
        now = time.monotonic()
        gap, self._last_read = now - self._last_read, now
        self._seconds += min(gap, _LONGEST_GAP_SECONDS)
        return self._seconds


def steps(seconds: float) -> Iterator[float]:
    """For how long each attempt may block, until `seconds` are over. There is at least one."""
    stopwatch, left = Stopwatch(), seconds
    while True:
        yield max(min(left, STEP_SECONDS), 0)
        if (left := seconds - stopwatch.read()) <= 0:
            return
