"""A group's place in a job.

Subgroups are process sets in the default group's job. So all of a process's collectives have one
order, which NCCL needs, and share its threads and connections.
"""

from __future__ import annotations

import collections
import contextlib
import os
from datetime import timedelta
from multiprocessing.util import Finalize
from typing import Any

import torch.distributed as dist

from perseus.errors import BadCallError
from perseus.runtime import crash
from perseus.runtime.communicators import Communicator, Ranks
from perseus.runtime.summary import FrontEnd
from perseus.torch.ddp.backend import futures
from perseus.torch.ddp.group_job import GroupJob, call_at_exit, seconds_of


class Membership:
    def __init__(self, options: Any) -> None:
        """Of torch's options for a new group."""
        ranks, size = tuple(options.global_ranks_in_group), options.group_size
        self.seconds = seconds_of(options.timeout)
        self.name = options.group_id
        self.has_ended = False
        self.missed_checks: set[str] = set()  # that have been reported
        self._is_world = not ranks
        self._name_counts: collections.Counter[str] = collections.Counter()
        self._endings: list[Finalize] = []  # of this group's own job; the world has all of them
        self._pairs: dict[int, Communicator] = {}  # by the other's rank in the group
        world: Membership | None = getattr(dist.group.WORLD, "membership", None) if ranks else None
        # A communicator's ranks rise.
        if world and list(ranks) == sorted(ranks):
            self.owner: GroupJob = world.owner
            self.name = world._unique(self.name, ranks)
            self._number = self.owner.open_group(f"{self.name} of {ranks}", ranks)
            self.comm = self.owner.comm(self._number, ranks, self.seconds)
        else:
            self.owner = GroupJob(
                options.store,
                options.group_rank,
                ranks or range(size),
                self._is_world,
                self.seconds,
                "init_process_group()" if self._is_world else "new_group()",
                FrontEnd.BACKEND,
            )
            self._number, self.comm = 0, self.owner.job.comms.world
            crash.watch_exit_codes()
            self._endings.append(call_at_exit(self._end_job))
            if world:
                world._endings = [x for x in world._endings if x.still_active()] + self._endings
        self.store = dist.PrefixStore(f"group {self._number}", self.owner.store)

    def _unique(self, name: str, ranks: Ranks) -> str:
        """Torch may give a new group the name of one that has been destroyed."""
        key = f"{name} of {ranks}"
        self._name_counts[key] += 1
        return name if self._name_counts[key] == 1 else f"{name}.{self._name_counts[key]}"

    def require_alive(self) -> None:
        if self.has_ended:
            raise BadCallError(f"the process group {self.name} has been destroyed")

    def comm_with(self, timeout: timedelta) -> Communicator:
        """For an operation that has a timeout of its own."""
        return self.owner.comm(self._number, self.comm.ranks, seconds_of(timeout))

    def pair_with(self, other: int) -> Communicator:
        """The set for messages to and from a rank, which lasts as long as the group."""
        self.require_alive()
        if other not in self._pairs:
            pair = tuple(sorted(self.comm.ranks[each] for each in (self.comm.index, other)))
            number = self.owner.open_pair(self._number, pair)
            self._pairs[other] = self.owner.comm(number, pair, self.seconds)
        return self._pairs[other]

    def set_timeout(self, timeout: timedelta) -> None:
        self.seconds = seconds_of(timeout)
        for comm in (self.comm, *list(self._pairs.values())):
            comm.channel.limit_waits(self.seconds)

    def end(self) -> None:
        """The ranks of a subgroup may meet elsewhere before they destroy it, so a thread waits for
        them. What all have submitted by then still completes.
        """
        had_ended, self.has_ended = self.has_ended, True
        if self._is_world:
            while self._endings:
                self._endings.pop()()
        elif not had_ended and self.owner.job.process_id == os.getpid():
            # Python 3.12 starts none for `atexit`. The group then goes with the job.
            with contextlib.suppress(RuntimeError):
                futures.in_background(self._release)

    def _release(self) -> None:
        if self._number:
            return self.owner.release(self._number)
        self.owner.say_farewell()
        self.owner.close()
        self._endings.pop().cancel()

    def _end_job(self) -> None:
        try:
            self.owner.close(lingers=True)
        finally:
            futures.await_background()

    def abort(self) -> None:
        self.owner.job.engine.fail("it has aborted its process group")
        self.end()
