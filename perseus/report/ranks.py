"""Where a step's time goes on each rank, and which ranks the others wait for."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from perseus.report import steps
from perseus.report.intervals import Cover, length
from perseus.report.trace import Interval, Rank

# In three steps of four, a slow rank works longer than is usual by both of these shares.
_OF_USUAL_WORK = 0.15
_OF_THE_STEP = 0.05


class Times(NamedTuple):
    """The parts of a step."""

    before_backward: float
    backward: float
    after_backward: float
    exposed: float
    waited: float

    @property
    def work(self) -> float:
        return self.before_backward + self.backward + self.after_backward

    @property
    def step(self) -> float:
        return sum(self)


@dataclasses.dataclass(frozen=True)
class Breakdown:
    rank: Rank
    cycles: list[Times]  # of the mean step in each
    times: Times  # their mean


def _break_down(rank: Rank, sample: steps.Sample) -> Breakdown:
    waits, passes, lanes = Cover(rank.waits), Cover(rank.passes), Cover(rank.transfers)

    def work(*windows: Interval) -> float:
        return max(sum(map(length, windows)) - waits.within(*windows), 0.0)

    def after_backward(step: Interval) -> float:
        ends = [each.end for each in passes.parts(step)]
        return work(Interval(ends[-1], step.end)) if ends else 0.0

    cycles = []
    for window in sample.windows(rank):
        backward = work(*passes.parts(window))
        after = sum(map(after_backward, steps.beginning_in(rank.steps, window)))
        exposed = lanes.within(*waits.parts(window))
        before, waited = work(window) - backward - after, waits.within(window) - exposed
        parts = before, backward, after, exposed, waited
        cycles.append(Times(*(max(each, 0.0) / sample.period for each in parts)))
    return Breakdown(rank, cycles, Times(*map(statistics.fmean, zip(*cycles))))


def break_down(ranks: Sequence[Rank], sample: steps.Sample) -> list[Breakdown]:
    """Of the ranks that have made typical steps."""
    return [_break_down(rank, sample) for rank in ranks if sample.windows(rank)]


@dataclasses.dataclass(frozen=True)
class Balance:
    """All ranks take equally long for a step, so what is compared is their own work."""

    slowest: Breakdown
    usual: Breakdown
    stragglers: list[Breakdown]

    @property
    def excess(self) -> float:
        return self.slowest.times.work - self.usual.times.work


def compare(breakdowns: Sequence[Breakdown]) -> Balance:
    rising = sorted(breakdowns, key=lambda each: each.times.work)
    usual = rising[(len(rising) - 1) // 4]  # not the median, since most of the ranks may be slow
    margin = max(_OF_USUAL_WORK * usual.times.work, _OF_THE_STEP * usual.times.step)

    def is_slow(other: Breakdown) -> bool:
        leads = sorted(own.work - theirs.work for own, theirs in zip(other.cycles, usual.cycles))
        return min(leads[len(leads) // 4], other.times.work - usual.times.work) > margin

    stragglers = list(filter(is_slow, rising))
    return Balance((stragglers or rising)[-1], usual, stragglers)


def call_sites(rank: Rank, sample: steps.Sample) -> list[tuple[str, float]]:
    """Where the program is blocked, and for how long in a step. The longest comes first."""
    windows, waits = sample.windows(rank), collections.defaultdict(list)
    for window in windows:
        for wait in steps.beginning_in(rank.waits, window):
            waits[wait.label].append(length(wait) / len(windows) / sample.period)
    return sorted(((site, sum(each)) for site, each in waits.items()), key=lambda pair: -pair[1])
