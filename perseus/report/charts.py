"""The page's pictures."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable

from perseus.report import units
from perseus.report.intervals import length
from perseus.report.markup import Markup, join, tag
from perseus.report.steps import Sample

_MOST_COLUMNS = 240
_FEWEST_COLUMNS = 40
_HEIGHT_IN_STEPS = 2.5


def bar(parts: Iterable[tuple[str, float, float, str]], whole: float) -> Markup:
    """Each part has a style, a begin, an end and a tooltip."""

    def percent(moment: float) -> float:
        return 100 * min(max(moment / whole, 0), 1) if whole else 0

    drawn = (
        tag("i", class_=style, title=title, style=f"left:{left:.2f}%;width:{right - left:.2f}%")
        for style, begin, end, title in parts
        if (left := percent(begin)) < (right := percent(end))
    )
    return tag("div", *drawn, class_="bar")


def key(style: str, text: str) -> Markup:
    return join(tag("i", class_=f"key {style}"), text)


def step_times(sample: Sample) -> Markup:
    """A column for each step, or for the longest of a run of them."""
    times = list(map(length, sample.rank.steps))
    typical = {first + index for first in sample.starts for index in range(sample.period)}
    top = _HEIGHT_IN_STEPS * statistics.fmean(times[each] for each in typical)
    top = max(top, 1.1 * max(times[each] for each in typical), 1e-9)
    run = math.ceil(len(times) / _MOST_COLUMNS)
    columns = []
    for first in range(0, len(times), run):
        members = range(first, min(first + run, len(times)))
        longest = max(members, key=times.__getitem__)
        tallest_typical = max(typical.intersection(members), key=times.__getitem__, default=None)
        for index in dict.fromkeys((longest, tallest_typical)):
            if index is not None:
                height = 100 * min(times[index] / top, 1)
                columns.append(
                    tag(
                        "rect",
                        tag("title", f"step {index + 1}: {units.duration(times[index])}"),
                        class_="typical" if index in typical else "other",
                        x=first // run,
                        y=f"{100 - height:.1f}",
                        width=0.8,
                        height=f"{height:.1f}",
                    )
                )
    box = f"0 0 {max(math.ceil(len(times) / run), _FEWEST_COLUMNS)} 100"
    chart = tag("svg", *columns, viewBox=box, preserveAspectRatio="none", role="img")
    return tag("figure", tag("figcaption", units.duration(top)), chart)
