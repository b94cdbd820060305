"""Ends a rank whose step takes too long. Some waits, as in MPI's start, hear nothing else."""

from __future__ import annotations

import faulthandler
import os
import threading
import time
from collections.abc import Callable

# The job's own timeouts get to come first, since they know who is at fault.
_GRACE_SECONDS = 5.0
# A launcher ends all ranks when one fails, and another may have yet to say why.
_LINGER_SECONDS = 2.0


def linger() -> None:
    time.sleep(_LINGER_SECONDS)


class Watchdog:
    def __init__(self, seconds: float, complain: Callable[[str], None]) -> None:
        self._seconds = seconds
        self._complain = complain
        self._timer: threading.Timer | None = None

    def begin(self, step: str) -> None:
        """Also ends the step before."""
        self.stop()
        limit = self._seconds + _GRACE_SECONDS
        self._timer = threading.Timer(limit, self._expire, [step])
        self._timer.daemon = True
        self._timer.start()
        # For a wait that holds the GIL.
        faulthandler.dump_traceback_later(limit + _LINGER_SECONDS + _GRACE_SECONDS, exit=True)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            faulthandler.cancel_dump_traceback_later()

    def _expire(self, step: str) -> None:
        self._complain(f"{step} took more than {self._seconds:g} s (--timeout)")
        linger()
        os._exit(1)
