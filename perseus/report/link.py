"""What one host's link carries in the typical steps, and how those would go with less of it."""

from __future__ import annotations

import collections
import dataclasses
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from perseus.report import steps
from perseus.report.intervals import Cover, length, shares
from perseus.report.trace import Interval, Rank, Trace, Transfer

_SMALL_BYTES = 4096  # their time is latency
_CLOCK_ERROR = 1e-4  # by which a wait may seem to end before its transfer


class Load(NamedTuple):
    """A transfer as the link sees it. Its `sent` and `on_network` are those of the whole host."""

    transfer: Transfer
    ready: float
    seconds: float  # its share of the time in which the link, or else the host, is busy
    for_bytes: float  # the part of that which would shrink with its bytes
    backward: Interval | None  # the latest pass to begin before it was submitted

    def scaled(self, ratio: float) -> Load:
        saved = self.for_bytes * (1 - ratio)
        return self._replace(seconds=self.seconds - saved, for_bytes=self.for_bytes - saved)


# What the link would carry in place of a load.
Change = Callable[[Load], Sequence[Load]]


@dataclasses.dataclass(frozen=True)
class Cycle:
    window: Interval
    crossing: list[Load]
    inside: list[Load]  # the host
    stalls: list[Interval]  # in which the program is blocked while the link is busy

    def time_saved(self, change: Change) -> float:
        """Replays the program. The link serves what is ready in turn, and each stall lasts until
        the transfers that had ended by its end are done. All else takes as long as it did."""
        loads = (new for load in self.crossing for new in change(load))
        queue = collections.deque(sorted(loads, key=lambda each: each.ready))
        under_way: list[tuple[float, float]] = []  # when each ended, and when it ends now
        saved = free_at = 0.0
        for stall in self.stalls:
            while queue and queue[0].ready < stall.end:
                load = queue.popleft()
                free_at = max(free_at, min(load.ready, stall.begin) - saved) + load.seconds
                under_way.append((load.transfer.end - _CLOCK_ERROR, free_at))
            if awaited := [now for then, now in under_way if then <= stall.end]:
                saved = max(stall.end - max(stall.begin - saved, *awaited), 0.0)
                under_way = [each for each in under_way if each[0] > stall.end]
        return saved


@dataclasses.dataclass(frozen=True)
class Link:
    cycles: list[Cycle]
    step_count: int

    @property
    def crossing(self) -> list[Load]:
        return [load for cycle in self.cycles for load in cycle.crossing]

    @property
    def inside(self) -> list[Load]:
        return [load for cycle in self.cycles for load in cycle.inside]

    @property
    def busy(self) -> float:
        """In a step, as are `sent`, `stalled` and `gain`."""
        return sum(each.seconds for each in self.crossing) / self.step_count

    @property
    def sent(self) -> float:
        return sum(each.transfer.sent for each in self.crossing) / self.step_count

    @property
    def stalled(self) -> float:
        return sum(length(x) for cycle in self.cycles for x in cycle.stalls) / self.step_count

    def gain(self, change: Change) -> float:
        """Beside a replay with no change, so that the model's own error drops out."""
        saved = sum(x.time_saved(change) - x.time_saved(lambda load: [load]) for x in self.cycles)
        return min(max(saved / self.step_count, 0.0), self.stalled)


def _of_host(own: list[Transfer], neighbours: Sequence[Rank], window: Interval) -> list[Transfer]:
    """In two levels, any of a host's ranks may carry a transfer across."""
    around = Interval(window.begin - length(window), window.end + length(window))
    theirs = collections.defaultdict(list)
    for rank in neighbours:
        for each in steps.beginning_in(rank.transfers, around):
            theirs[each.names].append(each)
    merged = []
    for one in own:
        parts = [one, *(x for x in theirs[one.names] if x.begin < one.end and one.begin < x.end)]
        sent, on_network = sum(x.sent for x in parts), max(x.on_network for x in parts)
        merged.append(one._replace(sent=sent, on_network=on_network))
    return merged


def _for_bytes(one: Transfer, seconds: float, latency: float) -> float:
    if seconds <= 0:
        return 0.0
    # The link rests only while all the lanes that share it do other work, such as encoding.
    elsewhere = 0.0 if one.on_nccl else max(1 - one.on_network / length(one), 0.0)
    lanes = length(one) / seconds
    return seconds * max(1 - elsewhere**lanes - latency / length(one), 0.0)


def _loads(transfers: list[Transfer], passes: list[Interval], latency: float) -> list[Load]:
    busy, loads = Cover(transfers), []
    for one, seconds in zip(transfers, shares(transfers, [x.sent or x.size for x in transfers])):
        # While the link was busy it queued. For the rest of its delay it waited for other ranks.
        ready = one.begin - busy.within(Interval(min(one.submitted, one.begin), one.begin))
        backward = next((each for each in reversed(passes) if each.begin <= one.submitted), None)
        loads.append(Load(one, ready, seconds, _for_bytes(one, seconds, latency), backward))
    return loads


def measure(trace: Trace, rank: Rank, sample: steps.Sample) -> Link:
    neighbours = [each for each in trace.ranks if each.host == rank.host and each is not rank]
    has_hosts = len(neighbours) + 1 < len(trace.ranks)
    small = sorted(
        each.on_network
        for one in (rank, *neighbours)
        for each in one.transfers
        if 0 < each.sent <= _SMALL_BYTES
    )
    # A low one, since many of them queue behind buckets.
    latency = statistics.median_low(small[: len(small) // 5 + 1]) if small else 0.0

    def crosses(each: Transfer) -> bool:
        return each.sent > 0 or (each.on_nccl and (has_hosts or each.wire.startswith("blocks")))

    waits, cycles = Cover(rank.waits), []
    for window in sample.windows(rank):
        transfers = _of_host(steps.beginning_in(rank.transfers, window), neighbours, window)
        crossing = [each for each in transfers if crosses(each)]
        inside = [each for each in transfers if not crosses(each)]
        passes = steps.beginning_in(rank.passes, window)
        stalls = [part for busy in Cover(crossing).parts(window) for part in waits.parts(busy)]
        cycles.append(
            Cycle(window, _loads(crossing, passes, latency), _loads(inside, passes, 0.0), stalls)
        )
    return Link(cycles, len(cycles) * sample.period)
