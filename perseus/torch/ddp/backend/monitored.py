"""`monitored_barrier`: a barrier that names the ranks that are late, and leaves the job running.

Each rank signs in, in the store. The first whose wait ends, either way, writes down who is
missing, and that holds for all, so a rank that comes late fails too.
"""

from __future__ import annotations

import contextlib
import json
from datetime import timedelta

import torch.distributed as dist

from perseus.errors import HorovodInternalError, MismatchError
from perseus.failure import FailureKind
from perseus.torch.ddp.backend.membership import Membership

_LONGEST_WAIT_SECONDS = 1e9


class MonitoredBarrier:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._store = dist.PrefixStore("monitored barrier", membership.store)
        self._count = 0

    def wait(self, seconds: float, names_all: bool) -> None:
        self._membership.require_alive()
        comm, stall = self._membership.comm_with(timedelta(0)), None
        self._count += 1
        with contextlib.suppress(RuntimeError):  # it has gone with a rank, which the barrier names
            self._store.set(f"rank {comm.index}", str(self._count))
        try:
            barrier = comm.channel.barrier(f"monitored barrier {self._count}", False)
            is_full = barrier.wait(seconds=min(seconds, _LONGEST_WAIT_SECONDS))
        except MismatchError as error:  # the others have long been waiting for something else
            is_full, stall = False, error
        except HorovodInternalError as error:  # the job is over, and perhaps its store
            if error.failure is None:
                raise
            # A silent rank may have the store, which would then not answer.
            if error.failure.kind is not FailureKind.SILENT and (missing := self._read_verdict()):
                when = "before a rank gave up and ended the job"
                raise RuntimeError(self._describe(missing, names_all, when)) from error
            shown = self._membership.owner.job.rendezvous.shown
            if error.failure.rank not in [shown(rank) for rank in comm.ranks]:
                raise
            text = f"Rank {error.failure.rank} failed to pass monitoredBarrier: {error}"
            raise type(error)(text, failure=error.failure) from None
        if missing := self._agree_on([] if is_full else self._find_missing(comm.size)):
            when = "within GLOO_TIMEOUT_SECONDS" if stall else f"in {seconds:g} s"
            raise RuntimeError(self._describe(missing, names_all, when)) from stall
        self._tidy_up(comm.index)

    def _find_missing(self, size: int) -> list[int]:
        return [rank for rank in range(size) if self._store.add(f"rank {rank}", 0) < self._count]

    def _agree_on(self, missing: list[int]) -> list[int]:
        verdict = self._store.compare_set(f"missing {self._count}", "", json.dumps(missing))
        return json.loads(verdict)  # type: ignore[no-any-return]

    def _read_verdict(self) -> list[int]:
        """A rank that has ended the job because this barrier has failed there is not to blame."""
        with contextlib.suppress(RuntimeError):
            if self._store.check([key := f"missing {self._count}"]):
                return json.loads(self._store.get(key))  # type: ignore[no-any-return]
        return []

    def _tidy_up(self, index: int) -> None:
        """All ranks have come here, and so have read the verdict on the barrier before."""
        if index == 0 and self._count > 1:
            with contextlib.suppress(RuntimeError):  # not every store can
                self._store.delete_key(f"missing {self._count - 1}")

    def _describe(self, missing: list[int], names_all: bool, when: str) -> str:
        """With the phrases of Gloo's errors, which programs look for."""
        comm, shown = self._membership.comm, self._membership.owner.job.rendezvous.shown
        first, own, *late = (shown(comm.ranks[rank]) for rank in (0, comm.index, *missing))
        who = f"Ranks {', '.join(map(str, late))}" if names_all else f"Rank {late[0]}"
        text = f"{who} failed to pass monitoredBarrier {when}"
        if comm.index in missing:
            return f"{text}. Rank {own} came after the others had given up"
        if comm.index == 0:
            return f"{text}. Rank {own} timed out in monitoredBarrier"
        return (
            f"{text}. Rank {own} successfully reached monitoredBarrier, but received errors while "
            f"waiting for send/recv from rank {first}"
        )
