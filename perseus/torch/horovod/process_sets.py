"""Process sets: some of the ranks, with collectives of their own."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable
from typing import Any

from perseus._core import Kind
from perseus.errors import BadCallError
from perseus.runtime import current
from perseus.runtime.communicators import Communicator, Listing, Ranks
from perseus.torch.ops import handles, objects

_CHANGE = "changing the process sets"


def is_communicator(value: Any) -> bool:
    """Without importing mpi4py.MPI, which would start MPI."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(value, mpi.Comm)


def as_ranks(value: Any, subject: str) -> Ranks:
    try:
        return tuple(map(operator.index, value))
    except TypeError:
        raise ValueError(
            f"{subject} takes a list of ranks or an mpi4py communicator, not {value!r}"
        ) from None


class ProcessSet:
    """Ranks of the job, or the ranks of an mpi4py communicator.

    It can be used once `init(process_sets=...)` or `add_process_set` has given it an id.
    """

    process_set_id: int | None = None
    ranks: list[int] | None = None
    mpi_comm: Any = None

    def __init__(self, ranks_or_comm: Any) -> None:
        if is_communicator(ranks_or_comm):
            self.mpi_comm = ranks_or_comm
        else:
            self.ranks = sorted(as_ranks(ranks_or_comm, "ProcessSet"))

    def size(self) -> int | None:
        """None without an id."""
        return None if self.process_set_id is None else len(listing_of(self).ranks)

    def rank(self) -> int | None:
        """This rank's place in the set; None without an id. Raises ValueError outside the set."""
        return None if self.process_set_id is None else comm_of(self).index

    def included(self) -> bool | None:
        """None for a communicator without an id."""
        return None if self.ranks is None else current.job().placement.rank in self.ranks

    def __repr__(self) -> str:
        fields = (
            f"{name}={getattr(self, name)}" for name in ("process_set_id", "ranks", "mpi_comm")
        )
        return f"ProcessSet({', '.join(fields)})"

    def __reduce__(self) -> Any:
        if self is global_process_set:
            return "global_process_set"
        return ProcessSet, ((),), {"ranks": self.ranks, "process_set_id": self.process_set_id}


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


def _find(process_set: ProcessSet) -> Listing | None:
    listing = current.job().comms.by_ranks.get(tuple(process_set.ranks or ()))
    return listing if listing and listing.id == process_set.process_set_id else None


def listing_of(process_set: Any) -> Listing:
    if not isinstance(process_set, ProcessSet):
        raise TypeError(f"process_set must be a ProcessSet, not {type(process_set).__name__}")
    if listing := _find(process_set):
        return listing
    raise ValueError(f"{process_set} has been removed, or was never added; see add_process_set()")


def comm_of(process_set: Any, kind: Kind | None = None, name: Any = None) -> Communicator:
    """With `kind` and `name`, the whole job hears of an argument that is no process set."""
    if process_set is global_process_set:
        try:
            return current.job().comms.world
        except ValueError as error:
            raise BadCallError(*error.args) from None
    try:
        listing = listing_of(process_set)
    except TypeError as error:
        if kind is not None:
            handles.refuse(kind, name, error)
        raise
    if listing.comm is None:
        raise ValueError(f"rank {current.job().placement.rank} is not in {process_set}")
    return listing.comm


def _ranks_in_job(process_set: ProcessSet) -> Ranks:
    job = current.job()
    if process_set.ranks is None:
        return tuple(job.rendezvous.ranks_of(process_set.mpi_comm))
    ranks, size = process_set.ranks, job.placement.size
    if not ranks or len(set(ranks)) < len(ranks) or not all(0 <= each < size for each in ranks):
        raise ValueError(f"a process set takes distinct ranks from 0 to {size - 1}, not {ranks}")
    return tuple(sorted(ranks))


def _require_same_change(change: str) -> None:
    """A gather, so that it fails if a rank has joined and would miss the change."""
    by_rank = objects.allgather_object({"the change": change}, _CHANGE, current.world())
    objects.raise_differences("the process sets", by_rank)


def _adopt(process_set: ProcessSet, ranks: Ranks) -> None:
    process_set.ranks = list(ranks)
    process_set.process_set_id = current.job().comms.by_ranks[ranks].id


def _require_dynamic() -> None:
    if not current.job().settings.dynamic_process_sets:
        raise ValueError("HOROVOD_DYNAMIC_PROCESS_SETS is 0, so only init() takes process sets")


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Registers a set, and returns it. All ranks of the job call this, with the same ranks."""
    _require_dynamic()
    with handles.refusing(Kind.ALLGATHER, _CHANGE):
        added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
        if added.ranks is None:
            raise NotImplementedError("only init() takes a process set from a communicator")
        ranks = _ranks_in_job(added)
    _require_same_change(f"to add {list(ranks)}")
    comms = current.job().comms
    if ranks in comms.by_ranks:
        raise ValueError(f"there is already a process set of ranks {list(ranks)}")
    comms.add(ranks)
    _adopt(added, ranks)
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """All ranks of the job call this. Returns False for the global set, or one that has no id."""
    _require_dynamic()
    listing = None if process_set is global_process_set else _find(process_set)
    if listing is None or listing.id == 0:
        return False
    _require_same_change(f"to remove {list(listing.ranks)}")
    process_set.process_set_id = None
    current.job().comms.remove(listing)
    return True


def add_static(process_sets: Iterable[ProcessSet]) -> None:
    """All ranks call this. Ranks may hold different halves of a communicator that was split."""
    with handles.refusing(Kind.ALLGATHER, _CHANGE):
        given = list(process_sets)
        if not all(isinstance(each, ProcessSet) for each in given):
            raise ValueError("process_sets takes a list of ProcessSet objects, or 'dynamic'")
        own = [_ranks_in_job(each) for each in given]
        for index, ranks in enumerate(own):
            if ranks in own[:index] or ranks == current.world().ranks:
                raise ValueError(f"entry {index} of process_sets is a duplicate: {list(ranks)}")
    from_lists = [ranks for ranks, each in zip(own, given) if each.mpi_comm is None]
    from_comms = [ranks for ranks in own if ranks not in from_lists]
    by_rank = objects.allgather_object((from_lists, from_comms), _CHANGE, current.world())
    lists = {rank: {"process_sets": str(each[0])} for rank, each in by_rank.items()}
    objects.raise_differences("the process sets", lists)
    of_any_rank = [(at, ranks) for _, comms in by_rank.values() for at, ranks in enumerate(comms)]
    comms = current.job().comms
    for ranks in [*(ranks for _, ranks in sorted(of_any_rank)), *from_lists]:
        if ranks not in comms.by_ranks:
            comms.add(ranks)
    for process_set, ranks in zip(given, own):
        _adopt(process_set, ranks)
