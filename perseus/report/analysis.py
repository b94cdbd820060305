"""All that is measured in a trace."""

from __future__ import annotations

import dataclasses

from perseus.report import link as links
from perseus.report import ranks, steps
from perseus.report.trace import Trace


@dataclasses.dataclass(frozen=True)
class Analysis:
    trace: Trace
    sample: steps.Sample
    breakdowns: list[ranks.Breakdown]
    balance: ranks.Balance
    link: links.Link  # as the slowest rank sees it, whose gradients are the last to be ready

    @property
    def times(self) -> ranks.Times:
        return self.balance.slowest.times

    @property
    def has_steps(self) -> bool:
        return self.sample.whole is None

    @property
    def is_on_nccl(self) -> bool:
        return any(each.transfer.on_nccl for each in (*self.link.crossing, *self.link.inside))

    @property
    def host_count(self) -> int:
        return len({rank.host for rank in self.trace.ranks})


def analyse(trace: Trace) -> Analysis:
    sample = steps.choose(trace)
    breakdowns = ranks.break_down(trace.ranks, sample)
    balance = ranks.compare(breakdowns)
    link = links.measure(trace, balance.slowest.rank, sample)
    return Analysis(trace, sample, breakdowns, balance, link)
