"""The time and the bytes of a step between hosts, beside the peers."""

from __future__ import annotations

import argparse
import collections
import sys
from collections.abc import Iterator
from pathlib import Path

import network_report
import networks
from launching import Starter, follow
from network_plan import GIGABIT, HOROVOD, SITES, Layout, Plan


def parse_arguments() -> tuple[Plan, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", action="store_true", help=f"at {SITES.link}")
    parser.add_argument("--layouts", nargs="+", metavar="HOSTSxRANKS", help="such as 2x1")
    parser.add_argument("--only", nargs="+", metavar="ENTRY", help="as the tables name them")
    parser.add_argument("--rounds", type=int, default=3, help="of the main entries, on 2 hosts")
    parser.add_argument("--deadline", type=float, default=600, help="seconds for each launch")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="a folder")
    arguments = parser.parse_args()
    plan = SITES if arguments.sites else GIGABIT
    entries = {name: None for layout in plan.layouts.values() for name in layout.entries}
    for option, known in (("layouts", list(plan.layouts)), ("only", list(entries))):
        chosen = getattr(arguments, option) or known
        if not set(chosen) <= set(known):
            parser.error(f"--{option} takes {', '.join(map(repr, known))}")
        setattr(arguments, option, chosen)
    return plan, arguments


def launches(layout: Layout, arguments: argparse.Namespace) -> Iterator[list[str]]:
    """Horovod keeps a core busy and starts only once, so each of its entries has a launch."""
    rounds = [*layout.entries, *layout.repeated * (arguments.rounds - 1)]
    names = [name for name in rounds if name in arguments.only]
    yield from ([name] for name in names if name in HOROVOD)
    if others := [name for name in names if name not in HOROVOD]:
        yield others


def measure(
    start: Starter, plan: Plan, label: str, arguments: argparse.Namespace
) -> network_report.Costs:
    costs: network_report.Costs = collections.defaultdict(list)
    layout = plan.layouts[label]
    for names in launches(layout, arguments):
        words = ["tuned" if plan.is_tuned else "untuned", str(plan.seconds), *names]
        for row in follow(start, layout.ranks, "network_rank.py", words, arguments.deadline):
            text = f"{label}, {row['entry']}: {row['ms']:.4g} ms, {row['MB']:.4g} MB"
            print(text, file=sys.stderr, flush=True)
            costs[row.pop("entry")].append(row)
    return dict(costs)


def main() -> None:
    plan, arguments = parse_arguments()
    arguments.output.mkdir(parents=True, exist_ok=True)
    text = f"A step of `slim` at {plan.link}.\n"
    if arguments.sites:
        with networks.two_sites() as start:
            text += f"{networks.probe(start)}\n"
    results = {}
    for label in arguments.layouts:
        with plan.layouts[label].network() as start:
            results[label] = measure(start, plan, label, arguments)
        text += f"\n{network_report.costs_table(label, results[label], plan.yardsticks)}"
        (arguments.output / f"{plan.name}.md").write_text(text)
    network_report.plot(results, plan.link, arguments.output / f"{plan.name}.png")
    print(f"\n{text}\nThe tables and the plot are in {arguments.output}")


if __name__ == "__main__":
    main()
