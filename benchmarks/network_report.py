"""The results between two hosts, as Markdown tables and as a plot."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from matplotlib.figure import Figure

import network_plan
from network_plan import ENTRIES
from report import number_text, table

Results = dict[tuple[int, str, str], list[float]]  # by ranks, entry and unit: each round or seed

TRAINING_RANKS = 4


def _verdict(goal: str, is_met: bool) -> str:
    return f"{goal}, {'met' if is_met else 'MISSED'}"


def _layout(ranks: int) -> str:
    return f"2 x {ranks // 2}"


class Report:
    def __init__(self, results: Results, sizes: Sequence[int]) -> None:
        self._results, self._sizes = results, sizes

    def _median(self, ranks: int, name: str, unit: str) -> float | None:
        values = self._results.get((ranks, name, unit))
        return statistics.median(values) if values else None

    def _percents(self, name: str) -> list[float]:
        return self._results.get((TRAINING_RANKS, name, "percent"), [])

    def _accuracy(self, name: str) -> list[str]:
        own, exact, points = self._percents(name), self._percents("FP32"), ENTRIES[name].points
        if not own:
            return ["", ""]
        mean = statistics.mean(own)
        spread = f"{mean:.1f} ± {statistics.pstdev(own):.1f}"
        if not (exact and points):
            return [spread, ""]
        change = mean - statistics.mean(exact)
        return [spread, f"{change:+.1f}" + ("" if change >= -points else ", MISSED")]

    def _entry_row(self, name: str) -> list[str]:
        values = [self._median(ranks, name, unit) for ranks in self._sizes for unit in ("ms", "MB")]
        cells = ["" if value is None else number_text(round(value, 3)) for value in values]
        return [name, *cells, *self._accuracy(name)]

    def _speed_rows(self, ranks: int) -> Iterator[list[str]]:
        for goal in network_plan.speed_goals(ranks):
            own = self._results.get((ranks, goal.entry, "ms"))
            others = {name: ms for name in goal.others if (ms := self._median(ranks, name, "ms"))}
            if own and others:
                best = min(others, key=others.__getitem__)
                ratios = [a / b for a, b in zip(self._results[ranks, best, "ms"], own)]
                ratio = statistics.median(ratios)
                found = f"{ratio:.2f}x {best} ({min(ratios):.2f} to {max(ratios):.2f})"
                yield [goal.entry, found, _verdict(f"{goal.ratio:g}x", ratio >= goal.ratio)]

    def _byte_rows(self, ranks: int) -> Iterator[list[str]]:
        usual, most = self._median(ranks, "default", "MB"), network_plan.MOST_MEGABYTES
        if usual:
            yield ["default", f"{usual:.2f} MB", _verdict(f"at most {most} MB", usual <= most)]
        for name, goal in network_plan.SAVINGS.items():
            if usual and (own := self._median(ranks, name, "MB")):
                saved = round(100 * (1 - own / usual), 1)
                yield [name, f"{saved}% fewer bytes", _verdict(f"{goal:g}%", saved >= goal)]

    def tables(self) -> str:
        columns = [f"{unit}, {_layout(ranks)}" for ranks in self._sizes for unit in ("ms", "MB")]
        rows = [row for row in map(self._entry_row, ENTRIES) if any(row[1:])]
        goals = [
            [_layout(ranks), *row]
            for ranks in self._sizes
            for row in (*self._speed_rows(ranks), *self._byte_rows(ranks))
        ]
        return (
            table(["setting", *columns, "accuracy, %", "beside FP32"], rows)
            + "\n"
            + table(["hosts x ranks", "setting", "result", "goal"], goals)
        )

    def plot(self, path: Path) -> None:
        ranks = TRAINING_RANKS
        names = [name for name in ENTRIES if self._median(ranks, name, "ms")]
        names = [name for name in names if "TCP" not in name and ENTRIES[name].library != "alone"]
        figure = Figure(figsize=(11, 1.2 + 0.27 * len(names)), layout="constrained")
        *costs, accuracy = figure.subplots(1, 3, sharey=True)
        colours = ["C0" if ENTRIES[name].library == "Perseus" else "0.6" for name in names]
        for axes, unit in zip(costs, ("MB", "ms")):
            values = [self._median(ranks, name, unit) or 0 for name in names]
            bars = axes.barh(names, values, color=colours)
            axes.bar_label(bars, list(map(number_text, values)), fontsize=8, padding=2)
            axes.set_xlabel(f"{unit} a step")
            axes.margins(x=0.15, y=0.01)
        for row, percents in enumerate(map(self._percents, names)):
            if percents:
                accuracy.plot(percents, [row] * len(percents), ".", color="C0", alpha=0.3)
                accuracy.plot(statistics.mean(percents), row, "|", color="black", markersize=12)
        accuracy.set_xlabel("% accuracy: seeds and mean")
        figure.suptitle("2 hosts x 2 ranks: a step of slim, and the accuracy of the example")
        accuracy.invert_yaxis()
        figure.savefig(path, dpi=100)
