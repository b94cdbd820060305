"""How ranks talk before the engine runs: all to all, in JSON, through what the launcher offers."""

from __future__ import annotations

import abc
import json
import socket
from collections.abc import Callable, Sequence
from typing import Any

from perseus.errors import SettingsError, StartError
from perseus.transport.base import Route, Transport
from perseus.transport.placement import host_label, list_ranks

# Ranks may reach init() far apart, say when one of them downloads a data set first.
START_TIMEOUT_SECONDS = 1800.0
# Once all are in it, only a connection's own timeout, 120 s at most, holds a live rank up.
_STEP_TIMEOUT_SECONDS = 150.0


def place_among(ranks: Sequence[int], rank: int, size: int) -> int:
    """The new rank of a launched one, if only `ranks` form the job."""
    if len(set(ranks)) < len(ranks) or not all(0 <= each < size for each in ranks):
        raise ValueError(f"comm is {list(ranks)}; it takes distinct ranks from 0 to {size - 1}")
    if rank not in ranks:
        raise ValueError(f"comm is {list(ranks)}, which leaves out this rank, {rank}")
    return ranks.index(rank)


class Rendezvous(abc.ABC):
    rank: int
    size: int
    transport_name: str
    # Under a DDP launcher, the name by which all hosts reach rank 0, and the port it listens on.
    master_address: str | None = None
    store_port: int | None = None
    takes_port = False  # whether PERSEUS_MASTER_PORT applies
    given_host: str | None = None  # what the user called this host; other names are other hosts
    # In a job of a process group, its ranks' numbers in the whole program.
    shown_ranks: Sequence[int] = ()
    start_seconds = START_TIMEOUT_SECONDS
    entrance = "init()"  # what a program calls to come here
    is_elastic = False  # some ranks may have been in earlier jobs, and others not
    rounds = 0

    def shown(self, rank: int) -> int:
        return self.shown_ranks[rank] if self.shown_ranks else rank

    @property
    def patience(self) -> float:
        return self.start_seconds if self.rounds == 1 else _STEP_TIMEOUT_SECONDS

    def gave_up_on(self, ranks: Sequence[int]) -> StartError:
        what = "did not call" if self.rounds == 1 else "stopped answering inside"
        who = list_ranks(map(self.shown, ranks)) if ranks else "some rank"
        return StartError(f"{who} {what} {self.entrance}; gave up after {self.patience:g} s")

    @property
    def host_label(self) -> str:
        return host_label(socket.gethostname(), self.given_host)

    @abc.abstractmethod
    def allgather(self, message: bytes) -> list[bytes]:
        """Every rank's message, by rank."""

    @abc.abstractmethod
    def open_transports(self, routes: list[Route], capacity: int) -> list[Transport]:
        """One transport over all ranks for each route. All ranks call this together."""

    def ranks_of(self, communicator: Any) -> list[int]:
        """Which ranks of the job an mpi4py communicator has."""
        raise ValueError("a process set from a communicator needs a job that runs on MPI")

    def close(self, broken: bool) -> None:  # noqa: B027
        """Called last. `broken` says that other ranks may never answer again."""

    def everyone(self, step: Callable[[], Any]) -> list[Any]:
        """Runs `step` and returns every rank's result. If it fails on any rank, all ranks raise."""
        cause = None
        try:
            outcome = {"result": step()}
        except Exception as error:
            cause = error
            outcome = {
                "error": f"rank {self.shown(self.rank)} on host {self.host_label}: {error}",
                "is_setting": isinstance(error, SettingsError),
            }
        self.rounds += 1
        outcomes = [json.loads(each) for each in self.allgather(json.dumps(outcome).encode())]
        failures = [each for each in outcomes if "error" in each]
        if failures:
            # A rank that merely gave up waiting for another comes last.
            first = min(failures, key=lambda each: "timed out" in each["error"])
            raise (SettingsError if first["is_setting"] else StartError)(first["error"]) from cause
        return [each["result"] for each in outcomes]


class Alone(Rendezvous):
    """A job of one rank."""

    rank = 0
    size = 1
    transport_name = "none"

    def allgather(self, message: bytes) -> list[bytes]:
        return [message]

    def open_transports(self, routes: list[Route], capacity: int) -> list[Transport]:
        return []
