"""Tells the other ranks at once when an exception has ended this one's program.

Threads and exit handlers may keep the process alive for long, while the other ranks wait.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Protocol


class _Job(Protocol):
    @property
    def engine(self) -> Any: ...
    @property
    def process_id(self) -> int: ...


_jobs: weakref.WeakSet[_Job] = weakref.WeakSet()
_has_exited_badly = False
_listeners: list[Callable[[BaseException], None]] = []


def watch(job: _Job) -> None:
    _jobs.add(job)


def on_crash(listener: Callable[[BaseException], None]) -> None:
    _listeners.append(listener)


class _Witness:
    """Is freed with its SystemExit. If none of the program's code runs then, none has caught it."""

    def __del__(self) -> None:
        global _has_exited_badly
        catcher = sys._getframe().f_back
        if catcher is None or catcher.f_globals.get("__name__") == "multiprocessing.process":
            _has_exited_badly = True


@functools.cache
def watch_exit_codes() -> None:
    """Python tells its exit handlers of an exception, but not of `sys.exit(1)`."""
    exit = sys.exit

    @functools.wraps(exit)
    def noted(status: Any = None, /) -> NoReturn:
        try:
            exit(status)
        except SystemExit as error:
            if error.code:
                error._witness = _Witness()  # type: ignore[attr-defined]
            raise

    sys.exit = noted


def is_exiting_badly() -> bool:
    """In an exit handler, or in a `finally` on the way out."""
    error = sys.exc_info()[1]
    return _has_exited_badly or (isinstance(error, SystemExit) and bool(error.code))


def has_happened() -> bool:
    return isinstance(getattr(sys, "last_value", None), Exception) and not hasattr(sys, "ps1")


def _leave() -> None:
    if not has_happened():
        return
    for listener in _listeners:
        listener(sys.last_value)  # type: ignore[arg-type]
    for job in list(_jobs):
        if job.process_id == os.getpid():
            job.engine.leave_after_exception()


# The one hook that runs before Python joins its threads. It refuses once that has begun.
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_leave)  # type: ignore[attr-defined]
