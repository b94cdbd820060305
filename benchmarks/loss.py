"""The held-out loss of two language models under each setting that loses something.

All train on 2 hosts of one rank, on an unlimited link: the link changes no result. The parts:

  timing       a step of the small model, on the link between sites
  equal-steps  the small model, for the same steps under each setting
  equal-time   the small model, for the steps that fit the same time by that timing
  fine-tuning  distilgpt2, which is downloaded

Results are merged into loss.json, from which the tables and the plot are made.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import loss_plot
import loss_report
import networks
from language_models import load_distilgpt2
from launching import Starter, follow
from loss_plan import EQUAL_STEPS, EQUAL_TIME, FINE_TUNING, PARTS, TIMING, UNTRAINED
from loss_results import Results, Row
from wire_settings import SETTINGS


def parse_arguments() -> argparse.Namespace:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    entries = list(dict.fromkeys(name for names in PARTS.values() for name in names))
    add = parser.add_argument
    add("--parts", nargs="*", choices=PARTS, default=list(PARTS), help="none: only report")
    add("--only", nargs="+", choices=entries, default=entries, metavar="ENTRY")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="fine-tuning takes the first")
    add("--steps", type=int, default=500, help="of equal-steps")
    add("--seconds", type=float, default=20, help="of equal-time")
    add("--fine-tuning-steps", type=int, default=40)
    add("--deadline", type=float, default=1200, help="seconds for each part")
    add("--output", type=Path, default=Path("build/benchmark"), help="a folder")
    return parser.parse_args()


def steps_in(seconds: float, entry: str, results: Results) -> int:
    """The nearest number of whole cycles."""
    cost, cycle = results.cost(entry), SETTINGS[entry].cycle
    if not cost:
        raise SystemExit(f"{EQUAL_TIME} needs the part {TIMING} for {entry!r}")
    return max(round(seconds * 1e3 / float(cost["ms"]) / cycle), 1) * cycle


def runs_of(part: str, arguments: argparse.Namespace, results: Results) -> list[Row]:
    entries = [name for name in PARTS[part] if name in arguments.only]
    if part == TIMING:
        return [{"entry": name, "seed": 0} for name in entries]
    if part == EQUAL_TIME:
        steps = {name: steps_in(arguments.seconds, name, results) for name in entries}
    else:
        count = arguments.steps if part == EQUAL_STEPS else arguments.fine_tuning_steps
        steps = {name: 0 if name == UNTRAINED else count for name in entries}
    seeds = arguments.seeds[:1] if part == FINE_TUNING else arguments.seeds
    return [{"entry": name, "seed": seed, "steps": steps[name]} for seed in seeds for name in steps]


def measure(start: Starter, part: str, runs: list[Row], results: Results, deadline: float) -> None:
    words = ["distilgpt2" if part == FINE_TUNING else "small", *map(json.dumps, runs)]
    for row in follow(start, 2, "loss_rank.py", words, deadline):
        results.add(part, row)
        if part == TIMING:
            text = f"{row['ms']:.4g} ms, {row['MB']:.4g} MB"
        else:
            text = f"seed {row['seed']}, {row['steps']} steps, loss {row['curve'][-1][1]:.4f}"
        print(f"{part}, {row['entry']}: {text}", file=sys.stderr, flush=True)


def main() -> None:
    arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    if FINE_TUNING in arguments.parts:
        load_distilgpt2(download=True)
    results = Results(arguments.output / "loss.json")
    for part in PARTS:
        if part in arguments.parts and (runs := runs_of(part, arguments, results)):
            with networks.two_sites() if part == TIMING else networks.unlimited_hosts() as start:
                if part == TIMING:
                    results.set_link(networks.probe(start))
                measure(start, part, runs, results, arguments.deadline)
    text = loss_report.tables(results)
    (arguments.output / "loss.md").write_text(text)
    loss_plot.plot(results, arguments.output / "loss.png")
    print(f"\n{text}\nThe raw results, the tables and the plot are in {arguments.output}")


if __name__ == "__main__":
    main()
