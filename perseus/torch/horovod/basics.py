"""Starting and ending the job, and this rank's place in it."""

from __future__ import annotations

from typing import Any

from perseus.job import current


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Joins the job that the launcher started; with none, makes a job of one rank.

    All ranks must call it. It does nothing if the job is running, and may follow `shutdown()`.
    """
    if comm or process_sets:
        raise NotImplementedError("init() takes no comm or process_sets: a job has all its ranks")
    current.init()


def shutdown() -> None:
    """Ends the job, as exiting does. A collective on another rank then fails, naming this one."""
    current.shutdown()


def is_initialized() -> bool:
    return current.running() is not None


def rank() -> int:
    """This process's number, from 0. Like its kin, raises ValueError before `init()`."""
    return current.job().placement.rank


def size() -> int:
    """The number of ranks."""
    return current.job().placement.size


def local_rank() -> int:
    """This rank's number among those of its host."""
    return current.job().placement.local_rank


def local_size() -> int:
    """The number of ranks on this host."""
    return len(current.job().placement.local_ranks)


def cross_rank() -> int:
    """This rank's number among those with the same local rank."""
    return current.job().placement.cross_ranks.index(rank())


def cross_size() -> int:
    """The number of hosts that have a rank with this local rank."""
    return len(current.job().placement.cross_ranks)


class ProcessSet:
    """The ranks that take part in a collective. There is one set, of all ranks."""

    process_set_id = 0

    @property
    def ranks(self) -> list[int]:
        return list(range(size()))

    def size(self) -> int:
        return size()

    def rank(self) -> int:
        return rank()

    def included(self) -> bool:
        return True


global_process_set = ProcessSet()


def require_global(process_set: Any) -> None:
    if process_set is not global_process_set:
        raise NotImplementedError("process_set must be hvd.global_process_set")
