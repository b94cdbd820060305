"""Where and what the core's alarm raises, for a collective that has failed behind the program."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Sequence
from types import FrameType

from perseus.errors import HorovodInternalError
from perseus.failure import Failure


def thread_to_interrupt(threads: Sequence[int]) -> int | None:
    """The last of these that runs Python, or else the main one. None if this is a bad moment."""
    frames = sys._current_frames()
    for thread in (*reversed(threads), threading.main_thread().ident):
        if thread in frames:
            return None if _would_go_astray(frames[thread]) else thread
    return None


def _would_go_astray(frame: FrameType) -> bool:
    """A context manager would keep its lock. `__del__` and `logging` swallow exceptions."""
    return frame.f_code.co_name in ("__enter__", "__exit__") or any(
        each.f_code.co_name == "__del__" or each.f_globals.get("__name__") == "logging"
        for each, _ in traceback.walk_stack(frame)
    )


def class_that_makes(failure: Failure) -> type[HorovodInternalError]:
    """Python sends another thread only a class, which it calls with no arguments."""

    class Maker(HorovodInternalError):
        def __new__(cls, *_: object) -> HorovodInternalError:  # type: ignore[misc]
            return HorovodInternalError(failure.text, failure)

    return Maker
