"""Which steps are typical."""

from __future__ import annotations

import bisect
import collections
import dataclasses
from typing import TypeVar

from perseus.report.intervals import Timed, length
from perseus.report.trace import Interval, Rank, Trace, Transfer

_FEWEST_AFTER_TUNING = 5

_Event = TypeVar("_Event", Interval, Transfer)


def beginning_in(events: list[_Event], window: Interval) -> list[_Event]:
    first, last = (bisect.bisect_left(events, (each,)) for each in (window.begin, window.end))
    return events[first:last]


@dataclasses.dataclass(frozen=True)
class Sample:
    """The typical cycles. One is a step, unless accumulation or local steps make steps differ."""

    rank: Rank  # by whose steps they were chosen
    period: int  # the steps of a cycle
    starts: list[int]  # of each cycle, the index of its first step
    whole: Interval | None = None  # what is shown of a trace with no steps
    is_tuning: bool = False

    def windows(self, rank: Rank) -> list[Interval]:
        """A rank that was killed, or that joined, lacks the last ones."""
        if self.whole:
            return [self.whole]
        return [
            Interval(rank.steps[first].begin, rank.steps[first + self.period - 1].end)
            for first in self.starts
            if first + self.period <= len(rank.steps)
        ]


def full_period(trace: Trace) -> int:
    has_network = any(each.sent for rank in trace.ranks for each in rank.transfers)
    local_steps = trace.count_of("PERSEUS_LOCAL_STEPS") if has_network else 0
    return max(trace.count_of("PERSEUS_ACCUMULATE_N_STEPS"), local_steps, 1)


def _end_of_tuning(rank: Rank) -> float:
    """The ranks pool their times after each turn."""
    turns = (x.end for x in rank.transfers if any(name.endswith(".tuning") for name in x.names))
    return max(turns, default=0.0)


def choose(trace: Trace) -> Sample:
    counts = sorted(len(rank.steps) for rank in trace.ranks if rank.steps[1:])
    if not counts:
        events: list[Timed] = []
        for rank in trace.ranks:
            events += [*rank.transfers, *rank.waits, *rank.passes]
        begin = min((each.begin for each in events), default=0.0)
        end = max((each.end for each in events), default=0.0)
        return Sample(trace.ranks[0], 1, [], Interval(begin, end + 1e-9))
    # Of the steps that at least half of the ranks have made, the first holds the start-up.
    count = counts[len(counts) // 2]
    rank = next(each for each in trace.ranks if len(each.steps) == count)
    period = min(full_period(trace), count - 1)
    every = Sample(rank, period, list(range(1, count - period + 1, period)))
    cycles = dict(zip(every.starts, every.windows(rank)))

    tuned_at = _end_of_tuning(rank)
    tuned = {first: window for first, window in cycles.items() if window.begin >= tuned_at}
    is_tuning = len(tuned) < min(_FEWEST_AFTER_TUNING, len(cycles))
    cycles = cycles if is_tuning else tuned

    # By when they were submitted, since those of local steps may begin in the next step.
    buckets = sorted(x._replace(begin=x.submitted) for x in rank.transfers if x.role == "gradients")
    alike = collections.defaultdict(list)
    for first, window in cycles.items():
        own = beginning_in(buckets, window)
        alike[sum(len(x.names) for x in own), frozenset(x.wire for x in own)].append(first)
    usual = max(alike.values(), key=lambda starts: (len(starts), starts[-1]))
    usual.sort(key=lambda first: length(cycles[first]))
    quarter = (len(usual) + 1) // 4
    return Sample(rank, period, sorted(usual[quarter : len(usual) - quarter]), None, is_tuning)
