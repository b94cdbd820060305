"""Futures of collectives, whose callbacks may start more collectives, as PowerSGD's hook does.

Callbacks run on threads, in an order that differs among ranks. So what they start is matched by its
place in the chain of callbacks, and not by the order of the calls.
"""

from __future__ import annotations

import dataclasses
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

_LONGEST_WAY_OUT = 2.0

_helpers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_running = threading.local()


@dataclasses.dataclass(frozen=True)
class Lineage:
    group: object
    name: str
    _children: Iterator[int] = dataclasses.field(default_factory=lambda: itertools.count(1))

    def child(self) -> Lineage:
        return Lineage(self.group, f"{self.name}.{next(self._children)}")


def running_callback() -> Lineage | None:
    return getattr(_running, "lineage", None)


class Future(torch.futures.Future):  # type: ignore[type-arg]
    def __init__(
        self, devices: list[Any], lineage: Lineage | None, attend: Callable[[], object] | None
    ) -> None:
        """`attend` is a wait that the other ranks know of."""
        super().__init__(devices=devices)
        self._devices, self._lineage, self.attend = devices, lineage, attend

    def wait(self) -> Any:
        if attend := self.attend:
            attend()
        return super().wait()

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        lineage = self._lineage and self._lineage.child()

        def run(_: Any) -> None:
            outer, _running.lineage = running_callback(), lineage
            try:
                callback(self)
            finally:
                _running.lineage = outer

        super().add_done_callback(run)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        following = Future(self._devices, self._lineage and self._lineage.child(), self.attend)
        self.add_done_callback(lambda done: following.fulfil(lambda: callback(done)))
        return following

    def fulfil(self, compute: Callable[[], Any]) -> None:
        try:
            value = compute()
        except Exception as error:
            self.attend = None
            self.set_exception(error)
        else:
            self.attend = None
            self.set_result(value)


def in_background(function: Callable[[], None]) -> threading.Thread:
    """On a thread of its own, since a future's callback may wait for another future."""
    thread = threading.Thread(target=function, name="perseus-future", daemon=True)
    thread.start()
    _helpers.add(thread)
    return thread


def await_background() -> None:
    """After a job has ended. A thread that is inside torch when Python exits aborts the process."""
    deadline = time.monotonic() + _LONGEST_WAY_OUT
    for thread in list(_helpers):
        if thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
