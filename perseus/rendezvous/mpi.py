"""Rendezvous through mpi4py. Importing this module initialises MPI."""

from __future__ import annotations

import atexit
import itertools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import mpi4py.run
import numpy as np
from mpi4py import MPI

from perseus import _core
from perseus.errors import StartError
from perseus.rendezvous.base import Rendezvous, place_among
from perseus.rendezvous.detection import Launch
from perseus.transport.base import Network

if TYPE_CHECKING:
    import torch.distributed as dist

_TESTS_BEFORE_PAUSING = 20
_PAUSE = 0.002
_handle_of = MPI._handleof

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


def _poll(request: MPI.Request) -> None:
    """MPI's own waits spin at full speed, and cannot be interrupted."""
    for tests in itertools.count():
        if request.Test():
            return
        if tests >= _TESTS_BEFORE_PAUSING:
            time.sleep(_PAUSE)


class MpiRendezvous(Rendezvous):
    is_mpi = True
    _for_tensors: Sequence[MPI.Comm] = ()
    _closer: int | None = None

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
        _poll(request)
        return duplicate

    def allgather(self, message: bytes) -> list[bytes]:
        lengths = np.empty(self.size, np.int64)
        own_length = np.array([len(message)], np.int64)
        _poll(self._communicator.Iallgather(own_length, lengths))
        width = int(lengths.max())
        padded, rows = message.ljust(width), np.empty((self.size, width), np.uint8)
        request = self._communicator.Iallgather([padded, MPI.BYTE], [rows, MPI.BYTE])
        _poll(request)
        return [row[:length].tobytes() for row, length in zip(rows, lengths)]

    def prepare_mpi_network(self) -> Callable[[], Network]:
        self._for_tensors = [self._duplicate(self._communicator) for _ in range(2)]
        return self._make_network

    def _make_network(self) -> Network:
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise StartError(
                "MPI was initialised without support for threads, which a job on several hosts "
                "needs: leave mpi4py.rc.threads and mpi4py.rc.thread_level at their defaults"
            )
        for each in self._for_tensors:
            each.Set_errhandler(MPI.ERRORS_RETURN)
        handles = list(map(_handle_of, self._for_tensors))
        has_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        network = _core.mpi_network(
            MPI.__file__, handles, _handle_of(MPI.BYTE), self.rank, has_threads
        )
        # The program may finalize MPI itself. That begins by deleting these attributes.
        self._closer = MPI.Comm.Create_keyval(delete_fn=lambda *_: network.close())
        MPI.COMM_SELF.Set_attr(self._closer, True)
        return network

    def address_store(self, name: str) -> dist.Store:
        """All ranks set their addresses at the same points, so setting one is an allgather."""
        from perseus.rendezvous.address_store import AddressStore

        entries: dict[str, bytes] = {}

        def put(key: str, value: bytes) -> None:
            for each_key, text in self.everyone(lambda: (key, bytes(value).hex())):
                entries[each_key] = bytes.fromhex(text)

        return AddressStore(put, lambda key, _: entries[key])

    def close(self, exit_code: int) -> None:
        if exit_code:
            # MPI_Finalize would wait for the other ranks forever.
            _aborts_at_exit.set()
            mpi4py.run.set_abort_status(exit_code)
        elif not MPI.Is_finalized():
            for each in (self._communicator, *self._for_tensors):
                each.Free()
            if self._closer is not None:
                MPI.COMM_SELF.Delete_attr(self._closer)
                MPI.Comm.Free_keyval(self._closer)
