"""How ranks talk before the engine runs: all to all, in JSON, through what the launcher offers."""

from __future__ import annotations

import abc
import json
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from perseus import log
from perseus.errors import SettingsError, StartError
from perseus.failure import Failure, FailureKind
from perseus.transport import resources
from perseus.transport.base import Network
from perseus.transport.placement import host_label, list_ranks

if TYPE_CHECKING:
    import torch.distributed as dist

# Ranks may reach init() far apart, say when one of them downloads a data set first.
START_TIMEOUT_SECONDS = 1800.0
# Once all are in it, only a connection's own timeout, 120 s at most, holds a live rank up.
_STEP_TIMEOUT_SECONDS = 150.0
SECONDS_BEFORE_A_NOTICE = 30.0
# For what a step opens in passing, such as a module's file.
SPARE_DESCRIPTORS = 2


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
    is_mpi = False
    # Under a DDP launcher, the name by which all hosts reach rank 0, and the port it listens on.
    master_address: str | None = None
    store_port: int | None = None
    takes_port = False  # whether PERSEUS_MASTER_PORT applies
    given_host: str | None = None  # what the user called this host; other names are other hosts
    # In a job of a process group, its ranks' numbers in the whole program.
    shown_ranks: Sequence[int] = ()
    start_seconds = START_TIMEOUT_SECONDS
    step_seconds = _STEP_TIMEOUT_SECONDS
    unshared_error = ""  # that this rank has met in a step, until the others have heard it
    entrance = "init()"  # what a program calls to come here
    is_elastic = False  # some ranks may have been in earlier jobs, and others not
    size_unknown_to_mpi = 1  # what a program that also uses mpi4py would expect of its world
    rounds = 0

    def shown(self, rank: int) -> int:
        return self.shown_ranks[rank] if self.shown_ranks else rank

    @property
    def patience(self) -> float:
        return self.start_seconds if self.rounds == 1 else self.step_seconds

    def gave_up_on(self, ranks: Sequence[int]) -> StartError:
        what = "did not call" if self.rounds == 1 else "stopped answering inside"
        who = list_ranks(map(self.shown, ranks)) if ranks else "some rank"
        text = f"{who} {what} {self.entrance}; gave up after {self.patience:g} s"
        culprit = self.shown(ranks[0]) if len(ranks) == 1 else None
        return StartError(text, Failure(FailureKind.STALLED, culprit, "", text))

    def say_who_is_awaited(self, ranks: Sequence[int]) -> None:
        who = list_ranks(map(self.shown, ranks))
        log.warning(f"perseus: {self.entrance} is waiting for {who}")

    @property
    def host_label(self) -> str:
        return host_label(socket.gethostname(), self.given_host)

    @abc.abstractmethod
    def allgather(self, message: bytes) -> list[bytes]:
        """Every rank's message, by rank."""

    def address_store(self, name: str) -> dist.Store:
        """For Gloo: an empty one, which all ranks get by the same name."""
        raise NotImplementedError

    def prepare_mpi_network(self) -> Callable[[], Network]:
        """All ranks call this together. What it returns is each rank's own step."""
        raise NotImplementedError

    def ranks_of(self, communicator: Any) -> list[int]:
        """Which ranks of the job an mpi4py communicator has."""
        raise ValueError("a process set from a communicator needs a job that runs on MPI")

    def close(self, exit_code: int) -> None:  # noqa: B027
        """Called last. Unless the code is 0, other ranks may never answer again."""

    def everyone(self, step: Callable[[], Any]) -> list[Any]:
        """Runs `step` and returns every rank's result. If it fails on any rank, all ranks raise."""
        self._has_failed = False
        try:
            result = step()
        except Exception as error:
            if self._has_failed:  # in a step inside this one, so all ranks have heard of it
                raise
            self.unshared_error = resources.explain(error)
            report = {
                "error": self.unshared_error,
                "host": self.host_label,
                "is_setting": isinstance(error, SettingsError),
                "is_consequence": _is_consequence(error),
            }
            raise self._first_failure(self._exchange(report)) from error
        reports = self._exchange({"result": result})
        if any("error" in each for each in reports):
            raise self._first_failure(reports)
        return [each["result"] for each in reports]

    def _exchange(self, report: dict[str, Any]) -> list[dict[str, Any]]:
        self.rounds += 1
        return [json.loads(each) for each in self.allgather(json.dumps(report).encode())]

    def _first_failure(self, reports: list[dict[str, Any]]) -> Exception:
        failed = [(rank, each) for rank, each in enumerate(reports) if "error" in each]
        rank, first = min(failed, key=lambda pair: pair[1]["is_consequence"])
        error = failure_of(self.shown(rank), first["host"], first["error"])
        self._has_failed, self.unshared_error = True, ""
        return SettingsError(str(error)) if first["is_setting"] else error


def failure_of(rank: int, host: str, cause: str) -> StartError:
    text = f"rank {rank} on host {host}: {cause}"
    return StartError(text, Failure(FailureKind.FAILED, rank, host, text))


def _is_consequence(error: Exception) -> bool:
    """Whether the rank has merely missed another, which may know why."""
    failure = getattr(error, "failure", None)
    if failure:
        return failure.kind is not FailureKind.FAILED
    return isinstance(error, (ConnectionError, TimeoutError, socket.timeout))


class Alone(Rendezvous):
    """A job of one rank."""

    rank = 0
    size = 1

    def allgather(self, message: bytes) -> list[bytes]:
        return [message]
