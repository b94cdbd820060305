"""Rendezvous through mpi4py. Importing this module initialises MPI."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from typing import Any

import mpi4py.run
import numpy as np
from mpi4py import MPI

from perseus import _core
from perseus.errors import StartError
from perseus.rendezvous.base import Rendezvous, place_among
from perseus.rendezvous.detection import Launch
from perseus.transport.base import Route, Transport
from perseus.transport.mpi import MpiTransport, ProgressThread, poll

_RENDEZVOUS_PAUSE = 0.002

_aborts_at_exit = threading.Event()


def _finalize() -> None:
    if not (MPI.Is_finalized() or _aborts_at_exit.is_set()):
        MPI.Finalize()


def start(has_threads: bool) -> None:
    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE if has_threads else MPI.THREAD_SERIALIZED)
        atexit.register(_finalize)
    # A forked child shares this rank's connections, and its exit handlers would end them.
    _core.hide_mpi_from_children(MPI.__file__)


def is_meant_to_be_alone(among: Any) -> bool:
    return isinstance(among, MPI.Comm) and among == MPI.COMM_SELF


def mismatch(launch: Launch) -> str | None:
    """A library that does not understand the launcher starts a world of one in each process."""
    size = MPI.COMM_WORLD.Get_size()
    fewest = max(launch.rank + 1, int(os.environ.get("MPI_LOCALNRANKS") or 1))
    if size == launch.size if launch.size else size >= fewest:
        return None
    library = MPI.Get_library_version().split(",")[0].splitlines()[0].expandtabs(1)
    return (
        f"the launcher started {launch.size or f'at least {fewest}'} ranks, but MPI counts {size}: "
        f"mpi4py uses another MPI ({library}) than the launcher does. Start the job with that "
        "MPI's mpirun, or with perseusrun"
    )


def _guard_of_calls() -> contextlib.AbstractContextManager[object]:
    level = MPI.Query_thread()
    if level < MPI.THREAD_SERIALIZED:
        raise StartError(
            "MPI was initialised without support for threads, which a job on several hosts "
            "needs: leave mpi4py.rc.threads and mpi4py.rc.thread_level at their defaults"
        )
    return contextlib.nullcontext() if level == MPI.THREAD_MULTIPLE else threading.Lock()


class MpiRendezvous(Rendezvous):
    transport_name = "MPI"

    def __init__(self, among: Any) -> None:
        """`among` is a communicator, ranks of the world, or None for all of them."""
        world = MPI.COMM_WORLD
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
        poll(request.Test, _RENDEZVOUS_PAUSE)
        return duplicate

    def allgather(self, message: bytes) -> list[bytes]:
        lengths = np.empty(self.size, np.int64)
        own_length = np.array([len(message)], np.int64)
        poll(self._communicator.Iallgather(own_length, lengths).Test, _RENDEZVOUS_PAUSE)
        width = int(lengths.max())
        padded, rows = message.ljust(width), np.empty((self.size, width), np.uint8)
        request = self._communicator.Iallgather([padded, MPI.BYTE], [rows, MPI.BYTE])
        poll(request.Test, _RENDEZVOUS_PAUSE)
        return [row[:length].tobytes() for row, length in zip(rows, lengths)]

    def open_transports(self, routes: list[Route], capacity: int) -> list[Transport]:
        communicators = [self._duplicate(self._communicator) for _ in routes]
        transports: list[Transport] = []

        def prepare() -> None:
            guard, progress = _guard_of_calls(), ProgressThread()
            on_failure.callback(progress.stop)
            for communicator in communicators:
                transports.append(MpiTransport(communicator, capacity, guard, progress))
                on_failure.callback(transports[-1].close)

        with contextlib.ExitStack() as on_failure:
            self.everyone(prepare)
            on_failure.pop_all()
        return transports

    def close(self, exit_code: int) -> None:
        if exit_code:
            # MPI_Finalize would wait for the other ranks forever.
            _aborts_at_exit.set()
            mpi4py.run.set_abort_status(exit_code)
        elif not MPI.Is_finalized():
            self._communicator.Free()
