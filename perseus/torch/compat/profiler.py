"""When torch's profiler starts and stops, and ranges that end on another thread."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler

_profiler: Any = profiler


def follow(on_start: Callable[[], None], before_stop: Callable[[], None]) -> None:
    """`torch.profiler.profile` goes through these two methods, also under a schedule."""
    kind = _profiler.profile
    start, stop = kind._start_trace, kind.__exit__

    @functools.wraps(start)
    def start_trace(self: Any) -> None:
        start(self)
        on_start()

    @functools.wraps(stop)
    def exit(self: Any, *error: Any) -> Any:
        try:
            if self.enabled:
                before_stop()
        finally:
            result = stop(self, *error)
        return result

    kind._start_trace, kind.__exit__ = start_trace, exit
    if _profiler._is_profiler_enabled:
        on_start()


def open_range(name: str) -> torch.futures.Future[None]:
    """It ends when the future is set, which must be before the profiler stops and frees it."""
    future: torch.futures.Future[None] = torch.futures.Future()
    with _profiler.record_function(name) as record:
        record._call_end_callbacks_on_future(future)
    return future
