"""Operations in flight, as torch.distributed knows them."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch

from perseus import clock
from perseus.errors import HorovodInternalError
from perseus.torch import cuda
from perseus.torch.compat import distributed
from perseus.torch.ddp.backend import futures
from perseus.torch.ddp.backend.futures import Future, Lineage

_LONGEST_PAUSE = 0.001


class Pending(Protocol):
    def is_finished(self) -> bool: ...
    def wait_passively(self) -> None: ...
    def result_in_stream(self) -> Any: ...


def poll(condition: Callable[[], object], seconds: float) -> bool:
    waited, pause = clock.Stopwatch(), _LONGEST_PAUSE / 32
    while not condition():
        if waited.read() > seconds:
            return False
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    return True


class Work(distributed.Work):  # type: ignore[misc]
    """For tensors on a GPU, `wait` has the current stream wait, and not the host."""

    def __init__(
        self, pending: Pending | None, outputs: list[torch.Tensor], lineage: Lineage | None = None
    ) -> None:
        super().__init__()
        self._pending, self._outputs = pending, outputs
        self._value: Any = None
        self._error: Exception | None = None
        self._lineage = lineage
        self._future: Future | None = None
        self._helper: threading.Thread | None = None
        self._lock = threading.RLock()
        self.on_settled: Callable[[Work], None] | None = None

    def settle(self) -> None:
        """Waits, or has the current stream wait, and keeps an error for whoever asks."""
        with self._lock:
            if self._pending is None:
                return
            try:
                self._value = self._pending.result_in_stream()
            except HorovodInternalError as error:
                self._error, self._pending = error, None
        if on_settled := self.on_settled:
            on_settled(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout and not poll(self.is_completed, timeout.total_seconds()):
            raise RuntimeError(
                f"the operation has not finished within {timeout.total_seconds():g} s; it stays "
                "in flight"
            )
        self.settle()
        # As with Gloo, the future's callbacks are over too, unless this is one of them.
        if self._helper and not (
            futures.running_callback() or self._helper is threading.current_thread()
        ):
            self._helper.join()
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return False
        try:
            if self._pending is not None and not self._pending.is_finished():
                return False
            self.settle()
            return True
        finally:
            self._lock.release()

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        """Of a receive, in its group."""
        self.wait()
        return int(self._value)

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self._future is None:
            devices = list({each.device for each in self._outputs if each.is_cuda})
            future = self._future = Future(devices, self._lineage, self.settle)
            if self.is_completed():
                future.fulfil(self.result)
            else:
                self._helper = futures.in_background(lambda: self._fulfil(future, devices))
        return self._future

    def _fulfil(self, future: Future, devices: list[torch.device]) -> None:
        """A new thread has the default stream, and the program's work there must not wait."""
        with cuda.side_streams(devices):
            future.fulfil(self._quiet_result)

    def wait_passively(self) -> None:
        if pending := self._pending:
            with contextlib.suppress(HorovodInternalError):  # which `result` raises again
                pending.wait_passively()

    def _quiet_result(self) -> list[torch.Tensor]:
        self.wait_passively()
        self.settle()
        if self._error:
            raise self._error
        return self._outputs


class Several:
    def __init__(self, works: Sequence[Work], then: Callable[[], object] = bool) -> None:
        self._works, self._then = works, then

    def is_finished(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def wait_passively(self) -> None:
        for work in self._works:
            work.wait_passively()

    def result_in_stream(self) -> None:
        for work in self._works:
            work.wait()
        self._then()
