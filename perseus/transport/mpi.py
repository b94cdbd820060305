"""Bytes between hosts, through mpi4py. Importing this module initialises MPI."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI

from perseus.transport import resources
from perseus.transport.base import Transfers

# MPI's own waits spin at full speed and cannot be interrupted, so requests are polled instead.
_TESTS_BEFORE_PAUSING = 20
_TRANSFER_PAUSE = 0.0001
_PROGRESS_PAUSE = 0.01
_SECONDS_TO_STOP = 5.0

# Those with requests under way. After a failure they stay, as MPI may still write to their buffers.
_busy: list[MpiTransport] = []
# No transfer ends during a probe, since the program may use or finalize MPI right after one.
_probing = threading.Lock()


def poll(is_done: Callable[[], bool], pause: float) -> None:
    for tests in itertools.count():
        if is_done():
            return
        if tests >= _TESTS_BEFORE_PAUSING:
            time.sleep(pause)


class ProgressThread:
    """MPI moves bytes only while it is called, and a rank may be waiting inside its host."""

    def __init__(self) -> None:
        self._stops: queue.SimpleQueue[None] = queue.SimpleQueue()  # an Event allocates in a wait
        self._thread = resources.start_thread("perseus-mpi", self._run)

    def _run(self) -> None:
        while True:
            try:
                return self._stops.get(timeout=_PROGRESS_PAUSE)
            except (queue.Empty, MemoryError):
                with contextlib.suppress(MemoryError):  # which another thread will meet and report
                    _probe_busy()

    def stop(self) -> None:
        """It is waited for, since Python 3.9 can hang if a daemon wants the GIL as it exits."""
        self._stops.put(None)
        self._thread.join(_SECONDS_TO_STOP)


def _probe_busy() -> None:
    """A function of its own, so that no variable keeps a removed process set's buffer."""
    with _probing:
        for transport in set(_busy):
            transport.probe()


class MpiTransport:
    def __init__(
        self,
        communicator: MPI.Comm,
        capacity: int,
        guard: Any,
        progress: ProgressThread,
        tag: int = 0,
    ) -> None:
        self._progress = progress
        self._tag = tag
        self._communicator = communicator
        self._guard = guard
        self._aborted = False
        self.buffer = np.empty(capacity, np.uint8)

    def start(self, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        _busy.append(self)
        communicator = self._communicator
        with self._guard:
            requests = [
                start([self.buffer[offset : offset + length], MPI.BYTE], peer, self._tag)
                for start, transfers in (
                    (communicator.Irecv, receives),
                    (communicator.Isend, sends),
                )
                for peer, offset, length in transfers
            ]

        def is_done() -> bool:
            if self._aborted:
                raise RuntimeError("the transfer was aborted")
            with self._guard:
                return MPI.Request.Testall(requests)

        def finish() -> None:
            poll(is_done, _TRANSFER_PAUSE)
            with _probing:
                _busy.remove(self)

        return finish

    def probe(self) -> None:
        """For a message from this rank, which never comes: finding one would make no progress."""
        if not self._aborted:
            with self._guard, contextlib.suppress(MPI.Exception):  # the transfer reports failures
                self._communicator.Iprobe(self._communicator.Get_rank())

    def branch(self, tag: int) -> MpiTransport:
        return MpiTransport(self._communicator, len(self.buffer), self._guard, self._progress, tag)

    def abort(self) -> None:
        with _probing:
            self._aborted = True

    def close(self) -> None:
        """A job closes all its transports together, so the first stops the thread of all."""
        self._progress.stop()
        if not (self._aborted or self in _busy or MPI.Is_finalized()):
            self._communicator.Free()
