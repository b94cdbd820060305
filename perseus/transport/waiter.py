"""Waits that can be given up, for a library whose own waits cannot."""

from __future__ import annotations

import contextlib
import functools
import queue
import time
import weakref
from collections.abc import Callable

from perseus import clock
from perseus.transport import resources

_Wait = Callable[[], None]

# A thread that returns from torch while Python exits aborts the process, so it gets this long to.
_SECONDS_TO_RETURN = 0.3


class Waiter:
    """Does the waits in turn, on a thread that is left behind if one of them never returns."""

    def __init__(self, seconds: float) -> None:
        """A wait fails after `seconds` in which this process could run."""
        self._seconds = seconds
        self._waits: queue.SimpleQueue[_Wait | None] = queue.SimpleQueue()
        self._errors: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._started = self._finished = 0
        self._deadline: float | None = None
        serve = functools.partial(_serve, self._waits, self._errors)
        self._thread = resources.start_thread("perseus-waiter", serve)
        weakref.finalize(self, self._waits.put, None).atexit = False

    def start(self, wait: _Wait) -> _Wait:
        """Returns what to call in its place. One thread at a time may use the two."""
        self._started += 1
        self._waits.put(wait)
        return functools.partial(self._finish, self._started)

    def _finish(self, number: int) -> None:
        while self._finished < number:
            if error := self._await_next():
                self._errors.put(error)
                raise RuntimeError(str(error))
            self._finished += 1

    def _await_next(self) -> Exception | None:
        for step in clock.steps(self._seconds):
            with contextlib.suppress(queue.Empty):
                return self._errors.get(timeout=step)
        return TimeoutError(f"a transfer between hosts has not ended in {self._seconds:g} s")

    def give_up(self) -> None:
        """From any thread: what has not finished raises, now and later."""
        self._deadline = self._deadline or time.monotonic() + _SECONDS_TO_RETURN
        self._errors.put(RuntimeError("the transfer was given up"))
        self._waits.put(None)

    def close(self) -> None:
        self.give_up()
        assert self._deadline
        self._thread.join(max(self._deadline - time.monotonic(), 0))


def _serve(
    waits: queue.SimpleQueue[_Wait | None], errors: queue.SimpleQueue[Exception | None]
) -> None:
    while wait := waits.get():
        try:
            wait()
        except Exception as error:
            return errors.put(error.with_traceback(None))
        del wait  # and the transfers that it holds
        errors.put(None)
