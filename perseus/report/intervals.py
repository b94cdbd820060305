"""Arithmetic on stretches of time that may overlap."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Protocol

from perseus.report.trace import Interval


class Timed(Protocol):
    @property
    def begin(self) -> float: ...

    @property
    def end(self) -> float: ...


class Cover:
    """The union of intervals."""

    def __init__(self, intervals: Iterable[Timed]) -> None:
        self._begins: list[float] = []
        self._ends: list[float] = []
        for begin, end in sorted((each.begin, each.end) for each in intervals):
            if self._ends and begin <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._begins.append(begin)
                self._ends.append(end)

    def parts(self, window: Timed) -> list[Interval]:
        first = bisect.bisect_right(self._ends, window.begin)
        last = bisect.bisect_left(self._begins, window.end)
        return [
            Interval(max(begin, window.begin), min(end, window.end))
            for begin, end in zip(self._begins[first:last], self._ends[first:last])
        ]

    def within(self, *windows: Timed) -> float:
        return sum(length(part) for window in windows for part in self.parts(window))

    def begin_of(self, moment: float) -> float:
        """Of the unbroken stretch that `moment` is in."""
        return self._begins[bisect.bisect_right(self._begins, moment) - 1]


def length(interval: Timed) -> float:
    return interval.end - interval.begin


def shares(intervals: Sequence[Timed], amounts: Sequence[int]) -> list[float]:
    """Divides each moment among the intervals that cover it, in the ratio of their mean rates.

    So lanes that share a link count its time once, and the shares add up to the union.
    """
    # Whole numbers, since a running sum of floats would not come back to zero.
    rates = [1 + int(amount / max(length(x), 1e-9)) for x, amount in zip(intervals, amounts)]
    edges = sorted(
        itertools.chain.from_iterable(
            ((each.begin, 1, index), (each.end, -1, index)) for index, each in enumerate(intervals)
        )
    )
    found = [0.0] * len(intervals)
    last, total, per_rate = 0.0, 0, 0.0
    for moment, sign, index in edges:
        per_rate = per_rate + (moment - last) / total if total > 0 else 0.0
        found[index] -= sign * per_rate * rates[index] * (length(intervals[index]) > 0)
        last, total = moment, total + sign * rates[index] * (length(intervals[index]) > 0)
    return found
