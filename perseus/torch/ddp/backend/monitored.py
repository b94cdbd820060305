"""`monitored_barrier`: a barrier that names the ranks that are late, and leaves the job running.

Each rank signs in, in the group's store. The first whose wait ends, either way, writes down who is
missing, and that holds for all, so a rank that comes late fails too.
"""

from __future__ import annotations

import contextlib
import json
from datetime import timedelta

import torch.distributed as dist

from perseus.errors import HorovodInternalError
from perseus.torch.ddp.backend.membership import Membership

_LONGEST_WAIT_SECONDS = 1e9


class MonitoredBarrier:
    def __init__(self, membership: Membership, store: dist.Store) -> None:
        self._membership = membership
        self._store = dist.PrefixStore(f"monitored barrier/{membership.name}", store)
        self._count = 0

    def wait(self, seconds: float, names_all: bool) -> None:
        comm, failure = self._membership.comm_with(timedelta(0)), None
        self._count += 1
        self._store.set(f"rank {comm.index}", str(self._count))
        try:
            barrier = comm.channel.barrier(f"monitored barrier {self._count}", False)
            is_full = barrier.wait(seconds=min(seconds, _LONGEST_WAIT_SECONDS))
        except HorovodInternalError as error:
            is_full, failure = False, error
        try:
            missing = self._agree_on([] if is_full else self._find_missing(comm.size))
        except RuntimeError as error:  # the store has gone with the rank that kept it
            raise (failure or error) from None
        if missing:
            message = self._describe(missing, names_all, seconds, failure)
            raise (HorovodInternalError if failure else RuntimeError)(message) from failure
        if failure:
            raise failure
        self._tidy_up(comm.index)

    def _find_missing(self, size: int) -> list[int]:
        return [rank for rank in range(size) if self._store.add(f"rank {rank}", 0) < self._count]

    def _agree_on(self, missing: list[int]) -> list[int]:
        verdict = self._store.compare_set(f"missing {self._count}", "", json.dumps(missing))
        return json.loads(verdict)  # type: ignore[no-any-return]

    def _tidy_up(self, index: int) -> None:
        """All ranks have come here, and so have read the verdict on the barrier before."""
        if index == 0 and self._count > 1:
            with contextlib.suppress(RuntimeError):  # not every store can
                self._store.delete_key(f"missing {self._count - 1}")

    def _describe(
        self, missing: list[int], names_all: bool, seconds: float, failure: Exception | None
    ) -> str:
        """With the phrases of Gloo's errors, which programs look for."""
        comm, shown = self._membership.comm, self._membership.owner.job.rendezvous.shown
        first, own, *late = (shown(comm.ranks[rank]) for rank in (0, comm.index, *missing))
        who = f"Ranks {', '.join(map(str, late))}" if names_all else f"Rank {late[0]}"
        text = f"{who} failed to pass monitoredBarrier"
        text += f": {failure}" if failure else f" in {seconds:g} s"
        if comm.index in missing:
            return f"{text}. Rank {own} came after the others had given up"
        if comm.index == 0:
            return text if failure else f"{text}. Rank {own} timed out in monitoredBarrier"
        return (
            f"{text}. Rank {own} successfully reached monitoredBarrier, but received errors while "
            f"waiting for send/recv from rank {first}"
        )
