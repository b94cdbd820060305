"""Puts SIGTERM off until the last commit is on disk."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from perseus import log, settings
from perseus.errors import StartError
from perseus.rendezvous.kv_client import Client

_REPORT_SECONDS = 2.0


class Interrupted(BaseException):
    """SIGTERM has come inside `interrupting`."""


class _Handler:
    def __init__(self) -> None:
        self.has_come = self.interrupts = self.is_installed = False
        self._replaced: Any = signal.SIG_DFL

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.has_come = True
        if self.interrupts:
            self.interrupts = False
            raise Interrupted

    @property
    def _is_in_force(self) -> bool:
        return signal.getsignal(signal.SIGTERM) is self

    def install(self) -> None:
        """Also in place of one that the program has set since."""
        if not self._is_in_force:
            self._replaced = signal.signal(signal.SIGTERM, self) or signal.SIG_DFL
        self.is_installed = True

    def remove(self) -> None:
        if self._is_in_force:
            signal.signal(signal.SIGTERM, self._replaced)
        self.is_installed = False

    def pass_on(self) -> None:
        """The program's own handler comes last, since it may exit."""
        replaced, self._replaced = self._replaced, signal.SIG_DFL
        if self.has_come and callable(replaced):
            replaced(signal.SIGTERM, sys._getframe())


_handler = _Handler()
os.register_at_fork(after_in_child=_handler.remove)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """A signal that no commit has answered stays pending, for the next training function."""
    if not _is_main_thread():
        log.warning(
            "perseus: warning: SIGTERM will not save a checkpoint, since hvd.elastic.run is not on "
            "the main thread"
        )
    if _handler.is_installed or not _is_main_thread():
        yield
        return
    _handler.install()
    try:
        yield
    finally:
        _handler.remove()
        _handler.pass_on()


def is_pending() -> bool:
    if _handler.is_installed and _is_main_thread():
        _handler.install()
    return _handler.has_come


@contextlib.contextmanager
def interrupting() -> Iterator[None]:
    """Around a wait that no commit may ever follow."""
    _handler.interrupts = _is_main_thread()
    try:
        if _handler.has_come:
            raise Interrupted
        yield
    finally:
        _handler.interrupts = False


def leave(is_saved: bool | None) -> NoReturn:
    """A further SIGTERM, as from a launcher that passes its own on, is not to spoil the exit."""
    if _is_main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if directory := os.environ.get(settings.AGENT_VARIABLE):
        worker = os.environ.get(settings.WORKER_VARIABLE)
        request = {"kind": "leaving", "worker": worker and int(worker), "is_saved": is_saved}
        with contextlib.suppress(StartError, TimeoutError):
            client = Client.of_agent(Path(directory), _REPORT_SECONDS)
            with contextlib.closing(client):
                client.ask(request, b"", _REPORT_SECONDS)
    raise SystemExit(128 + signal.SIGTERM if is_saved is False else 0)
