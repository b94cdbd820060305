"""Rendezvous, and bytes between hosts, through mpi4py. Importing this module initialises MPI."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from typing import Any

import mpi4py.run
import numpy as np
from mpi4py import MPI

from perseus import _core
from perseus.errors import StartError
from perseus.job.rendezvous import Rendezvous, place_among
from perseus.job.transport import Route, Transfers, Transport

# MPI's own waits spin at full speed and cannot be interrupted, so requests are polled instead.
_TESTS_BEFORE_PAUSING = 20
_TRANSFER_PAUSE = 0.0001
_RENDEZVOUS_PAUSE = 0.002
_PROGRESS_PAUSE = 0.01

# Those with requests under way. After a failure they stay, as MPI may still write to their buffers.
_busy: list[MpiTransport] = []
# No transfer ends during a probe, since the program may use or finalize MPI right after one.
_probing = threading.Lock()


def _poll(is_done: Callable[[], bool], pause: float) -> None:
    for tests in itertools.count():
        if is_done():
            return
        if tests >= _TESTS_BEFORE_PAUSING:
            time.sleep(pause)


def _make_progress(stop: threading.Event) -> None:
    """MPI moves bytes only while it is called, and a rank may be waiting inside its host."""
    while not stop.wait(_PROGRESS_PAUSE):
        with _probing:
            for transport in set(_busy):
                transport.probe()


def _finalize() -> None:
    if not MPI.Is_finalized():
        MPI.Finalize()


class MpiTransport:
    def __init__(self, communicator: MPI.Comm, capacity: int, guard: Any, tag: int = 0) -> None:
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
            _poll(is_done, _TRANSFER_PAUSE)
            with _probing:
                _busy.remove(self)

        return finish

    def probe(self) -> None:
        """For a message from this rank, which never comes: finding one would make no progress."""
        if not self._aborted:
            with self._guard, contextlib.suppress(MPI.Exception):  # the transfer reports failures
                self._communicator.Iprobe(self._communicator.Get_rank())

    def branch(self, tag: int) -> MpiTransport:
        return MpiTransport(self._communicator, len(self.buffer), self._guard, tag)

    def abort(self) -> None:
        with _probing:
            self._aborted = True

    def close(self) -> None:
        if not (self._aborted or self in _busy or MPI.Is_finalized()):
            self._communicator.Free()


class MpiRendezvous(Rendezvous):
    transport_name = "MPI"

    def __init__(self, launched_size: int | None, among: Any, has_threads: bool) -> None:
        """`among` is a communicator, ranks of the world, or None for all of them."""
        if not MPI.Is_initialized():
            MPI.Init_thread(MPI.THREAD_MULTIPLE if has_threads else MPI.THREAD_SERIALIZED)
            atexit.register(_finalize)
        # A forked child shares this rank's connections, and its exit handlers would end them.
        _core.hide_mpi_from_children(MPI.__file__)
        world = MPI.COMM_WORLD
        if launched_size not in (None, world.Get_size()):
            library = MPI.Get_library_version().split(",")[0].splitlines()[0].expandtabs(1)
            raise StartError(
                f"the launcher started {launched_size} ranks, but MPI counts {world.Get_size()}: "
                f"mpi4py uses another MPI ({library}) than the launcher does. Start the job with "
                "that MPI's mpirun, or with perseusrun"
            )
        if isinstance(among, MPI.Comm):
            if among == MPI.COMM_NULL or among.Is_inter():
                raise ValueError("comm must be an intracommunicator that this process is in")
            self._communicator = self._duplicate(among)
        elif among:
            place_among(among, world.Get_rank(), world.Get_size())
            self._communicator = world.Create_group(world.Get_group().Incl(among))
        else:
            self._communicator = self._duplicate(world)
        self.rank, self.size = self._communicator.Get_rank(), self._communicator.Get_size()
        self._closed = threading.Event()

    def ranks_of(self, communicator: Any) -> list[int]:
        group, own = communicator.Get_group(), self._communicator.Get_group()
        ranks = MPI.Group.Translate_ranks(group, range(group.Get_size()), own)
        if MPI.UNDEFINED in ranks:
            raise ValueError("a process set's communicator has processes that are not in the job")
        return sorted(ranks)

    @staticmethod
    def _duplicate(communicator: MPI.Comm) -> MPI.Comm:
        """A communicator of our own keeps the user's MPI calls apart from ours."""
        duplicate, request = communicator.Idup()
        _poll(request.Test, _RENDEZVOUS_PAUSE)
        return duplicate

    def allgather(self, message: bytes) -> list[bytes]:
        lengths = np.empty(self.size, np.int64)
        own_length = np.array([len(message)], np.int64)
        _poll(self._communicator.Iallgather(own_length, lengths).Test, _RENDEZVOUS_PAUSE)
        width = int(lengths.max())
        padded, rows = message.ljust(width), np.empty((self.size, width), np.uint8)
        request = self._communicator.Iallgather([padded, MPI.BYTE], [rows, MPI.BYTE])
        _poll(request.Test, _RENDEZVOUS_PAUSE)
        return [row[:length].tobytes() for row, length in zip(rows, lengths)]

    def open_transports(self, routes: list[Route], capacity: int) -> list[Transport]:
        communicators = [self._duplicate(self._communicator) for _ in routes]
        level = MPI.Query_thread()
        if level < MPI.THREAD_SERIALIZED:
            raise StartError(
                "MPI was initialised without support for threads, which a job on several hosts "
                "needs: leave mpi4py.rc.threads and mpi4py.rc.thread_level at their defaults"
            )
        guard = contextlib.nullcontext() if level == MPI.THREAD_MULTIPLE else threading.Lock()
        threading.Thread(
            target=_make_progress, args=(self._closed,), name="perseus-mpi", daemon=True
        ).start()
        return [MpiTransport(communicator, capacity, guard) for communicator in communicators]

    def close(self, broken: bool) -> None:
        self._closed.set()
        if broken:
            # MPI_Finalize would wait for the lost rank forever.
            mpi4py.run.set_abort_status(1)
        elif not MPI.Is_finalized():
            self._communicator.Free()
