"""A group's place in a job.

Subgroups are comms in the default group's job. So all of a process's collectives have one order,
which NCCL needs, and share its threads and connections.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from perseus.runtime import crash
from perseus.runtime.communicators import Communicator
from perseus.runtime.summary import FrontEnd
from perseus.torch.ddp.backend import futures
from perseus.torch.ddp.backend.messages import Messages
from perseus.torch.ddp.group_job import GroupJob, call_at_exit, seconds_of


class Membership:
    def __init__(self, options: Any) -> None:
        """Of torch's options for a new group."""
        ranks, size = tuple(options.global_ranks_in_group), options.group_size
        self.seconds = seconds_of(options.timeout)
        self.name = options.group_id
        world: Membership | None = getattr(dist.group.WORLD, "membership", None) if ranks else None
        self._name_counts: collections.Counter[str] = collections.Counter()
        self._endings: list[Callable[[], object]] = []
        self.has_ended = False
        self.missed_checks: set[str] = set()  # that have been reported
        # A communicator's ranks rise.
        if world and list(ranks) == sorted(ranks):
            self.owner: GroupJob = world.owner
            self.name = world._unique(self.name, ranks)
            self._serial = self.owner.open(f"{self.name} of {ranks}", ranks)
            self.comm = self.owner.comm(self._serial, ranks, self.seconds)
        else:
            entrance = "new_group()" if ranks else "init_process_group()"
            self.owner = GroupJob(
                options.store,
                options.group_rank,
                ranks or range(size),
                not ranks,
                self.seconds,
                entrance,
                FrontEnd.BACKEND,
            )
            self._serial, self.comm = 0, self.owner.job.comms.world
            crash.watch_exit_codes()
            ending = call_at_exit(self._end_job)
            if world or not ranks:
                (world or self)._endings.append(ending)
        self.messages = Messages(self.owner, self.comm, self.name, self.seconds)

    def _unique(self, name: str, ranks: tuple[int, ...]) -> str:
        """Torch may give a new group the name of one that has been destroyed."""
        key = f"{name} of {ranks}"
        self._name_counts[key] += 1
        return name if self._name_counts[key] == 1 else f"{name}.{self._name_counts[key]}"

    def comm_with(self, timeout: timedelta) -> Communicator:
        """For an operation that has a timeout of its own."""
        return self.owner.comm(self._serial, self.comm.ranks, seconds_of(timeout))

    def set_timeout(self, timeout: timedelta) -> None:
        self.seconds = seconds_of(timeout)
        self.comm.channel.limit_waits(self.seconds)
        self.messages.limit_waits(self.seconds)

    def end(self) -> None:
        """The ranks of a subgroup may meet elsewhere before they destroy it, so its own job, if it
        has one, is left to the end of the default group or of the process.
        """
        self.has_ended = True
        while self._endings:
            self._endings.pop()()

    def _end_job(self) -> None:
        try:
            self.owner.close(lingers=True)
        finally:
            futures.await_background()

    def abort(self) -> None:
        self.owner.job.engine.fail("it has aborted its process group")
        self.end()
