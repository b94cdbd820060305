"""Arithmetic on stretches of time that may overlap."""

from __future__ import annotations

import bisect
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


def length(interval: Timed) -> float:
    return interval.end - interval.begin


def shares(intervals: Sequence[Timed], amounts: Sequence[int]) -> list[float]:
    """Divides each moment among the intervals that cover it, in the ratio of their mean rates.

    So lanes that share a link count its time once, and the shares add up to the union.
    """
    # Whole numbers, since a running sum of floats would not come back to zero.
    rates = [1 + int(amount / max(length(x), 1e-9)) for x, amount in zip(intervals, amounts)]
    edges = sorted(
        edge
        for index, each in enumerate(intervals)
        if length(each) > 0
        for edge in ((each.begin, 1, index), (each.end, -1, index))
    )
    found = [0.0] * len(intervals)
    last, total, per_rate = 0.0, 0, 0.0
    for moment, sign, index in edges:
        per_rate = per_rate + (moment - last) / total if total else 0.0
        found[index] -= sign * per_rate * rates[index]
        last, total = moment, total + sign * rates[index]
    return found
