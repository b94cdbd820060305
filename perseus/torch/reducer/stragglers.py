"""PERSEUS_PERF_CHECK_N_STEPS: finds the ranks that the others wait for.

All ranks take equally long for a step, since the quick ones wait. So what is compared is a rank's
own time: the step without its waits.
"""

from __future__ import annotations

import collections
import statistics
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch

from perseus import log
from perseus.runtime import stats
from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job
from perseus.torch.ops import collectives
from perseus.torch.ops.options import MAXIMUM
from perseus.torch.reducer.step_state import Context

_Compare = Callable[[torch.Tensor], None]

_FEWEST_STEPS = 4
_SHORTEST_WINDOW = 10
# A slow rank takes this much longer than the others in three steps out of four.
_FACTOR = 1.5
_LEAST_SECONDS = 0.005


def find(times: Mapping[int, tuple[float, float]]) -> Iterator[tuple[int, float]]:
    """From each rank's lower quartile and median, the slow ranks and what is usual for the rest."""
    medians = sorted(median for _, median in times.values())
    usual = statistics.median_low(medians)
    for rank, (quick, _) in times.items():
        if quick > max(_FACTOR * usual, usual + _LEAST_SECONDS):
            yield rank, usual


def is_due(job: Job, steps: int) -> bool:
    """Whether ranks that have made so many steps together compare their times now."""
    interval = job.settings.perf_check_steps
    return bool(interval) and steps % interval == 0 and steps > _FEWEST_STEPS


class Stopwatch:
    def __init__(self) -> None:
        self._key: object = None

    def note_step(self, context: Context) -> None:
        def compare(table: torch.Tensor) -> None:
            name = f"{context.label}.perf check"
            collectives.allreduce(table, name, MAXIMUM, in_place=True, wait=True, comm=context.comm)

        if self.lap(context.job, context.comm) and is_due(context.job, self._steps):
            self.report(context.job, context.comm, compare)

    def lap(self, job: Job, comm: Communicator) -> bool:
        """Returns whether steps are timed at all."""
        interval = job.settings.perf_check_steps
        if not interval or comm.size == 1:
            return False
        # After a join the ranks have made different numbers of steps, so they count anew.
        if self._key != (comm, job.comms.joins):
            self._key, self._steps, self._last = (comm, job.comms.joins), 0, 0.0
            window = max(interval, _SHORTEST_WINDOW)
            self._own_times: collections.deque[float] = collections.deque(maxlen=window)
        so_far = stats.stats()
        now = time.monotonic() - so_far.seconds_waited - so_far.seconds_exposed
        if self._steps:
            self._own_times.append(now - self._last)
        self._last = now
        self._steps += 1
        return True

    def report(self, job: Job, comm: Communicator, compare: _Compare) -> None:
        """`compare` takes the maximum of a table in place, over some or all ranks of `comm`."""
        gpu = job.engine.first_gpu()
        # A table with a row for each rank. That of a rank which has joined stays negative.
        table = torch.full((comm.size, 3), -1.0, dtype=torch.float64, device="cpu")
        own = [*np.quantile(self._own_times, [0.25, 0.5]), -1 if gpu is None else gpu]
        table.numpy()[comm.index] = own
        compare(table)
        rows = {rank: row for rank, row in zip(comm.ranks, table.tolist()) if row[1] >= 0}
        if min(rows) != job.placement.rank:
            return
        for rank, usual in find({rank: (row[0], row[1]) for rank, row in rows.items()}):
            _, median, device = rows[rank]
            line = (
                f"perseus: step {self._steps}: rank {job.rendezvous.shown(rank)} on host "
                f"{job.host_labels[rank]}, "
                f"device {'cpu' if device < 0 else f'cuda:{device:.0f}'}, is slow: it works for "
                f"{median * 1000:.1f} ms a step, where the usual time is {usual * 1000:.1f} ms"
            )
            log.requested(line)
