"""Waits that can be given up, for a library whose own waits cannot."""

from __future__ import annotations

import contextlib
import functools
import queue
import time
import weakref
from collections.abc import Callable

from perseus.transport import resources

_Wait = Callable[[], object]

# A thread that returns from torch while Python exits aborts the process, so it gets this long to.
_SECONDS_TO_RETURN = 0.3


class Waiter:
    """Does the waits in turn, on a thread that is left behind if one of them never returns."""

    def __init__(self) -> None:
        self._waits: queue.SimpleQueue[_Wait | None] = queue.SimpleQueue()
        self._errors: queue.SimpleQueue[str] = queue.SimpleQueue()  # empty for a success
        self._done, self._error = 0, ""
        self._deadline: float | None = None
        serve = functools.partial(_serve, self._waits, self._errors)
        self._thread = resources.start_thread("perseus-waiter", serve)
        weakref.finalize(self, self._waits.put, None).atexit = False

    def add(self, wait: _Wait) -> None:
        self._waits.put(wait)

    def wait(self, count: int, seconds: float) -> tuple[int, str]:
        """For the first so many. Returns how many are done, and why the next has failed."""
        deadline = time.monotonic() + seconds
        with contextlib.suppress(queue.Empty):
            while self._done < count and not self._error:
                self._error = self._errors.get(timeout=max(deadline - time.monotonic(), 0))
                self._done += not self._error
        return self._done, self._error

    def give_up(self) -> None:
        """From any thread: the thread ends when it can."""
        self._deadline = self._deadline or time.monotonic() + _SECONDS_TO_RETURN
        self._waits.put(None)

    def close(self) -> None:
        self.give_up()
        assert self._deadline
        self._thread.join(max(self._deadline - time.monotonic(), 0))


def _serve(waits: queue.SimpleQueue[_Wait | None], errors: queue.SimpleQueue[str]) -> None:
    while wait := waits.get():
        try:
            wait()
        except Exception as error:
            return errors.put(str(error) or type(error).__name__)
        del wait  # and the transfer that it holds
        errors.put("")
