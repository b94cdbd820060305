"""The time and the bytes of a step between hosts, as Markdown tables and as a plot."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from network_plan import Yardstick
from report import number_text, ratio_text, table
from wire_settings import SETTINGS

Costs = dict[str, list[dict[str, float]]]  # by entry, round and unit


def _median(costs: Costs, name: str, unit: str) -> float:
    return round(statistics.median(each[unit] for each in costs[name]), 3)


def _speed(costs: Costs, name: str, yardstick: Yardstick) -> str:
    """Round by round, since a shared machine's speed drifts."""
    measured = [each for each in yardstick.entries if each in costs]
    fastest = min(measured, key=lambda each: _median(costs, each, "ms"), default=name)
    if fastest == name:
        return ""
    ratios = [theirs["ms"] / own["ms"] for theirs, own in zip(costs[fastest], costs[name])]
    return ratio_text(ratios, fastest if len(yardstick.entries) > 1 else "")


def costs_table(layout: str, costs: Costs, yardsticks: Sequence[Yardstick]) -> str:
    rows = [
        [
            name,
            *(number_text(_median(costs, name, unit)) for unit in ("ms", "MB")),
            *(_speed(costs, name, yardstick) for yardstick in yardsticks),
        ]
        for name in costs
    ]
    return table([layout.replace("x", " x "), "ms", "MB", *(y.title for y in yardsticks)], rows)


def plot(results: Mapping[str, Costs], link: str, path: Path) -> None:
    names = list(dict.fromkeys(name for costs in results.values() for name in costs))
    figure = Figure(figsize=(3 + 2.2 * len(results), 1.3 + 0.27 * len(names)), layout="constrained")
    [panels] = figure.subplots(1, len(results), sharey=True, squeeze=False)
    for axes, (layout, costs) in zip(panels, results.items()):
        times = [_median(costs, name, "ms") for name in costs]
        colours = ["C0" if name in SETTINGS else "0.6" for name in costs]
        bars = axes.barh(list(map(names.index, costs)), times, color=colours)
        axes.bar_label(bars, list(map(number_text, times)), fontsize=8, padding=2)
        axes.set(title=layout.replace("x", " hosts x "), xlabel="ms a step")
        axes.margins(x=0.25, y=0.01)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    figure.suptitle(f"A step of slim at {link}")
    figure.savefig(path, dpi=100)
