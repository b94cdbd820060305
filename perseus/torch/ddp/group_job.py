"""A job among the ranks of one of torch's process groups, which meet in the group's store."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Sequence
from datetime import timedelta
from multiprocessing.util import Finalize
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from perseus import settings, strategy
from perseus.errors import HorovodInternalError
from perseus.rendezvous.torch_store import StoreRendezvous
from perseus.runtime import crash, startup, stats
from perseus.runtime.communicators import Communicator, Ranks
from perseus.runtime.summary import FrontEnd
from perseus.torch.compat import dynamo
from perseus.torch.ddp import set_numbers
from perseus.torch.ddp.set_numbers import SetNumbers

_LONGEST_TIMEOUT_SECONDS = 1e9  # more would overflow the core's clock


def seconds_of(timeout: timedelta) -> float:
    """As with Gloo, 0 is no limit."""
    if timeout < timedelta(0):
        raise ValueError(f"a timeout of {timeout.total_seconds():g} s is negative")
    return min(timeout.total_seconds() or math.inf, _LONGEST_TIMEOUT_SECONDS)


@functools.cache
def _count_steps() -> None:
    """These programs' optimizers are plain ones."""
    register_optimizer_step_post_hook(dynamo.untraced(lambda each, *_: stats.note_step(each)))


class GroupJob:
    """All ranks of the group make one together. It ends with `close`, or when the process does."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        global_ranks: Sequence[int],
        is_world: bool,
        seconds: float,
        entrance: str,
        front_end: FrontEnd,
    ) -> None:
        environment = strategy.environment()
        rendezvous = StoreRendezvous(store, rank, len(global_ranks), None)
        rendezvous.shown_ranks = global_ranks
        if settings.AGENT_VARIABLE in environment:  # perseusrun's hosts are those of its list
            rendezvous.given_host = environment.get("HOROVOD_HOSTNAME")
        rendezvous.start_seconds, rendezvous.entrance = seconds, entrance
        if is_world:
            port = environment.get("MASTER_PORT", "")
            rendezvous.master_address = environment.get("MASTER_ADDR") or None
            rendezvous.store_port = int(port) if port.isdecimal() else None
            rendezvous.takes_port = True
        else:  # several groups would compete for these
            for field in ("timeline", "timeline_of_all", "mark_cycles", "master_port"):
                environment.pop(settings.variable_of(field), None)
        _count_steps()
        self.job = startup.start_at(rendezvous, environment, front_end)
        self.job.comms.world.channel.limit_waits(seconds)
        self.store = rendezvous.job_store()
        self._numbers = SetNumbers(self.store)
        self._names: dict[int, dict[str, int]] = {0: {}}  # by group, its sets' names and numbers
        self._farewell_lock = threading.Lock()
        self._closing = threading.Lock()  # held for good by whoever closes
        self._has_said_farewell = False

    def open_group(self, name: str, ranks: Ranks) -> int:
        """Each of `ranks` asks for it by that name, when it likes. Returns its number."""
        number = self._numbers.for_group(name)
        self.job.comms.open(number, ranks, set_numbers.tag_of_group(number))
        self._names[number] = {name: number}
        return number

    def open_pair(self, group: int, ranks: Ranks) -> int:
        name = f"pair {ranks} in {group}"
        number = self._names[group][name] = self._numbers.for_pair(name)
        self.job.comms.open(number, ranks, set_numbers.tag_of_pairs(group), group)
        return number

    def comm(self, number: int, ranks: Ranks, seconds: float) -> Communicator:
        channel = self.job.comms.channel_of(number)
        channel.limit_waits(seconds)
        return Communicator(ranks, ranks.index(self.job.placement.rank), channel)

    def release(self, group: int) -> None:
        """Waits until all of its ranks have called this, or the job has ended."""
        with contextlib.suppress(HorovodInternalError):  # the ranks at work report it
            self.job.comms.release(group)
            for name, number in self._names.pop(group).items():
                self._numbers.free(name, number)

    def say_farewell(self) -> None:
        """Waits until all ranks have. A second thread waits for the first."""
        with self._farewell_lock, contextlib.suppress(HorovodInternalError):
            if not self._has_said_farewell:
                self._has_said_farewell = True
                self.job.engine.say_farewell()

    def close(self, lingers: bool = False) -> None:
        """With `lingers` it waits for all ranks: some may be at work in a subgroup."""
        if self.job.process_id != os.getpid() or not self._closing.acquire(blocking=False):
            return
        # A `finally` may close it on the way out.
        is_failing = crash.has_happened() or isinstance(sys.exc_info()[1], Exception)
        is_interrupted = any(
            isinstance(each, KeyboardInterrupt)
            for each in (sys.exc_info()[1], getattr(sys, "last_value", None))
        )
        try:
            if is_failing:
                self.job.engine.leave_after_exception()
            elif lingers and not (is_interrupted or crash.exit_code()):
                self.say_farewell()
        finally:
            self.job.close()

    def close_with(self, owner: Any) -> None:
        """The job holds the group's store, and so its port, which must not outlive the group."""
        call_at_exit(self._close_from_any_thread, owner)

    def _close_from_any_thread(self) -> None:
        """A collection may run on one of the job's own threads, which closing waits for."""
        if threading.current_thread() is threading.main_thread():
            self.close()
        else:
            threading.Thread(target=self.close, name="perseus-close", daemon=False).start()


def call_at_exit(function: Any, or_with: Any = None) -> Finalize:
    """Unlike `atexit`, also in a process that `multiprocessing` has forked."""
    return Finalize(or_with, function, exitpriority=0)
