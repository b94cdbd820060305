"""Shows each of the core's operations in `torch.profiler`, from its submission to its end."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable

import torch

from perseus import _core
from perseus.torch.compat import profiler

_SUFFIXES = {"collective": "", "gradients": " of gradients", "vote": " of a vote"}

_open: set[torch.futures.Future[None]] = set()
_lock = threading.RLock()  # held while a range ends, so that the profiler does not stop meanwhile
_is_on = False


def _begin(kind: str, role: str, size: int) -> Callable[[], None]:
    """The bytes are in the name, since torch records arguments only with `record_shapes`."""
    with _lock:
        if not _is_on:
            return lambda: None
        future = profiler.open_range(f"perseus:{kind}{_SUFFIXES[role]} ({size} bytes)")
        _open.add(future)
    return functools.partial(_end, future)


def _end(future: torch.futures.Future[None]) -> None:
    with _lock:
        if future in _open:
            _open.remove(future)
            future.set_result(None)


def _start() -> None:
    global _is_on
    _is_on = True
    _core.profile_with(_begin)


def _end_all() -> None:
    global _is_on
    with _lock:
        _is_on = False
        for future in list(_open):
            _end(future)


def _stop() -> None:
    """A range that ended on this thread would pass for the parent of all that came after it."""
    _core.profile_with(None)
    ender = threading.Thread(target=_end_all, name="perseus-profile")
    ender.start()
    ender.join()


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()


def install() -> None:
    os.register_at_fork(after_in_child=_forget_in_child)
    profiler.follow(_start, _stop)
