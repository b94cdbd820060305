"""Results as Markdown tables and as a plot."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

import plan

SIDES = ("Perseus", *plan.PEERS, plan.LIMIT)
FOOTPRINTS = {
    plan.TENSORS[0]: "µs a tensor, 400 in flight",
    plan.TENSORS[1]: "µs a tensor, 4,000 in flight",
    plan.IDLE: "% of a core while idle",
    plan.MEMORY: "resident MiB, training `wide`",
    plan.GROWTH: "MiB gained over 100,000 operations",
}


def number_text(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


class Results:
    """A machine's speed drifts, so a side is compared with Perseus in the same launch, or else in
    the first one of the same round.
    """

    def __init__(self) -> None:
        self._values: dict[plan.Key, dict[int, float]] = collections.defaultdict(dict)
        self._ratios: dict[plan.Key, list[float]] = collections.defaultdict(list)

    def add(self, ranks: int, work: str, number: int, values: Mapping[str, float]) -> None:
        own = values.get("Perseus", self._values[ranks, work, "Perseus"].get(number))
        for side, value in values.items():
            self._values[ranks, work, side].setdefault(number, value)
            if own and side != "Perseus":
                self._ratios[ranks, work, side].append(value / own)

    def median(self, ranks: int, work: str, side: str) -> float | None:
        rounds = self._values[ranks, work, side]
        return statistics.median(rounds.values()) if rounds else None

    def ratios(self, ranks: int, work: str, sides: Sequence[str]) -> dict[str, list[float]]:
        """Their times over Perseus's, round by round."""
        return {side: found for side in sides if (found := self._ratios[ranks, work, side])}


def ratio_text(ratios: Sequence[float], side: str = "") -> str:
    text = f"{number_text(statistics.median(ratios))}x {side}".strip()
    spread = f" ({number_text(min(ratios))} to {number_text(max(ratios))})"
    return text + spread if len(ratios) > 1 else text


def _comparison(results: Results, ranks: int, work: str) -> list[str]:
    peers = results.ratios(ranks, work, plan.PEERS)
    fastest = min(peers, key=lambda side: statistics.median(peers[side]), default=None)
    limit = results.ratios(ranks, work, [plan.LIMIT]).get(plan.LIMIT)
    return [
        ratio_text(peers[fastest], fastest) if fastest else "",
        ratio_text([1 / each for each in limit]) if limit else "",
    ]


def _filled(header: Sequence[str], rows: Sequence[Sequence[str]], labels: int) -> str:
    """A table without the rows and the columns that have no figure."""
    rows = [row for row in rows if any(row[labels:])]
    columns = [column for column in zip(header, *rows) if any(column[1:])]
    header, *rows = list(zip(*columns)) or [()]
    return table(header, rows) if rows else ""


def tables(results: Results, sizes: Sequence[int]) -> str:
    def cells(ranks: int, work: str) -> list[str]:
        medians = (results.median(ranks, work, side) for side in SIDES)
        return ["" if each is None else number_text(each) for each in medians]

    def speeds(ranks: int, work: str) -> list[str]:
        ratios = results.ratios(ranks, work, plan.PEERS)
        return [ratio_text(ratios[side]) if side in ratios else "" for side in plan.PEERS]

    timed = [(ranks, work) for ranks in sizes for work in plan.timed_works(ranks)]
    header = ["ranks", "work, ms", *SIDES, "speed over the fastest peer", "time over the barrier's"]
    times = [[str(r), work, *cells(r, work), *_comparison(results, r, work)] for r, work in timed]
    by_peer = [[work, *speeds(ranks, work)] for ranks, work in timed if ranks == 2]
    footprints = [[label, *cells(2, work)] for work, label in FOOTPRINTS.items()]
    texts = [
        _filled(header, times, 2),
        _filled(["speed at 2 ranks, over", *plan.PEERS], by_peer, 1),
        _filled(["at 2 ranks", *SIDES], footprints, 1),
    ]
    return "\n".join(filter(None, texts))


def plot(results: Results, sizes: Sequence[int], path: Path) -> None:
    figure = Figure(figsize=(9, 2.6 * len(sizes)), layout="constrained")
    others = SIDES[1:]
    width = 0.9 / len(plan.PEERS)
    for ranks, (axes,) in zip(sizes, figure.subplots(len(sizes), squeeze=False)):
        found = {work: results.ratios(ranks, work, others) for work in plan.timed_works(ranks)}
        by_work = {work: by_side for work, by_side in found.items() if by_side}
        for side in others:
            ratios = {
                index + width * (list(by_side).index(side) - (len(by_side) - 1) / 2): (
                    statistics.median(by_side[side])
                )
                for index, by_side in enumerate(by_work.values())
                if side in by_side
            }
            heights = [ratio - 1 for ratio in ratios.values()]
            bars = axes.bar(list(ratios), heights, width, bottom=1, label=side if ratios else None)
            axes.bar_label(
                bars, [number_text(float(f"{r:.2g}")) for r in ratios.values()], fontsize=6
            )
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(yscale="log", title=f"{ranks} ranks", ylabel="time / Perseus's time")
        axes.set_xticks(range(len(by_work)), [work.replace(" ", "\n", 1) for work in by_work])
        axes.use_sticky_edges = False
        axes.margins(y=0.15)
    figure.axes[0].legend(ncols=2, fontsize=8)
    figure.savefig(path, dpi=100)
