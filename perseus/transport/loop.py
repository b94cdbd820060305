"""An event loop on one thread.

Not asyncio's: that one swallows a callback's exception, and cannot run inside a notebook's.
"""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import math
import os
import select
import signal
from collections.abc import Callable, Iterable, Iterator

from perseus import clock

Callback = Callable[[], object]


def _always() -> bool:
    return True


class Loop:
    def __init__(self) -> None:
        self._watches: dict[tuple[int, int], tuple[Callback, Callable[[], bool]]] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()
        self._stopwatch = clock.Stopwatch()

    def now(self) -> float:
        """Stands still while the process is suspended, and may while no timer or limit is set."""
        return self._stopwatch.read()

    def on_readable(self, fd: int, callback: Callback, when: Callable[[], bool] = _always) -> None:
        self._watches[fd, select.POLLIN] = callback, when

    def on_writable(self, fd: int, callback: Callback, when: Callable[[], bool]) -> None:
        self._watches[fd, select.POLLOUT] = callback, when

    def forget(self, fd: int) -> None:
        for event in (select.POLLIN, select.POLLOUT):
            self._watches.pop((fd, event), None)

    def after(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (self.now() + seconds, next(self._order), callback))

    @contextlib.contextmanager
    def on_signals(self, numbers: Iterable[int], callback: Callable[[int], None]) -> Iterator[None]:
        """The callback runs between the others, never in the middle of one."""
        heard, told = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        before = {
            number: signal.signal(
                number, lambda n, _: self.after(0, functools.partial(callback, n))
            )
            for number in numbers
        }
        wakeup = signal.set_wakeup_fd(told, warn_on_full_buffer=False)
        self.on_readable(heard, lambda: os.read(heard, 4096))
        try:
            yield
        finally:
            signal.set_wakeup_fd(wakeup)
            for number, handler in before.items():
                signal.signal(number, handler)
            self.forget(heard)
            os.close(heard)
            os.close(told)

    def run(self, until: Callable[[], object], seconds: float = math.inf) -> bool:
        """Returns whether the condition came true in time."""
        deadline = self.now() + seconds
        while not until():
            if self.now() >= deadline:
                return False
            self._poll(min(deadline, self._timers[0][0]) if self._timers else deadline)
            while self._timers and self._timers[0][0] <= self.now():
                heapq.heappop(self._timers)[2]()
        return True

    def _poll(self, until: float) -> None:
        active = {key: watch for key, watch in self._watches.items() if watch[1]()}
        masks: dict[int, int] = {}
        for fd, event in active:
            masks[fd] = masks.get(fd, 0) | event
        poller = select.poll()
        for fd, mask in masks.items():
            poller.register(fd, mask)
        seconds = min(max(until - self.now(), 0), clock.STEP_SECONDS)
        for fd, events in poller.poll(1000 * seconds if until < math.inf else None):
            is_broken = events & ~(select.POLLIN | select.POLLOUT)
            for event in (select.POLLIN, select.POLLOUT):
                watch = active.get((fd, event))
                # An earlier callback may have closed the descriptor, and another reused it.
                if (
                    watch
                    and (is_broken or events & event)
                    and self._watches.get((fd, event)) is watch
                ):
                    watch[0]()
