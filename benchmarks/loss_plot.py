"""The small model's held-out loss against wall time."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from loss_plan import EQUAL_STEPS, EQUAL_TIME, PARTS
from loss_report import HOW_TIME_IS_FOUND, TITLES
from loss_results import Results

# A colour for each kind of setting, found by a word of its name. Its members differ in their lines.
COLOURS = {
    "local": "C3",
    "PowerSGD": "C4",
    "downsampling": "C1",
    "accumulation": "C5",
    "bits": "C2",
    "FP32": "black",
    "": "C0",  # 16 bits
}
LINES = (("-", "o"), ("--", "s"), (":", "^"), ("-.", "D"))


def _styles() -> dict[str, tuple[str, str, str]]:
    styles: dict[str, tuple[str, str, str]] = {}
    for entry in PARTS[EQUAL_STEPS]:
        colour = next(colour for word, colour in COLOURS.items() if word in entry)
        styles[entry] = colour, *LINES[sum(each[0] == colour for each in styles.values())]
    return styles


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(12, 5.6), layout="constrained")
    panels = dict(zip((EQUAL_STEPS, EQUAL_TIME), figure.subplots(1, 2, sharey=True)))
    legend = {}
    for part, axes in panels.items():
        for entry, (colour, line, marker) in _styles().items():
            curves = [row["curve"] for row in results.by_seed(part, entry).values()]
            if curves and (cost := results.cost(entry)):
                steps, losses = np.mean(curves, axis=0).T
                look = {"color": colour, "linestyle": line, "marker": marker, "markevery": [-1]}
                [legend[entry]] = axes.plot(steps * cost["ms"] / 1e3, losses, lw=1.3, **look)
        axes.set(title=TITLES[part], xlabel="seconds")
        axes.grid(alpha=0.3)
    if not legend:
        return
    by_steps = panels[EQUAL_STEPS]
    by_steps.set(xscale="log", ylabel="held-out loss, mean of the seeds")
    by_steps.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    by_steps.xaxis.set_major_formatter("{x:g}")
    figure.legend(legend.values(), legend, loc="outside right center", fontsize=9, handlelength=3)
    figure.supxlabel(f"{HOW_TIME_IS_FOUND} A mark is the end of a schedule.", fontsize=9)
    figure.savefig(path, dpi=100)
