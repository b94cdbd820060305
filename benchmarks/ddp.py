"""A DDP or FSDP script with and without Perseus, on one host and on two at 1 Gbit/s."""

from __future__ import annotations

import argparse
import dataclasses
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from launching import Starter, launch, on_this_host
from networks import two_hosts
from report import number_text, table


@dataclasses.dataclass(frozen=True)
class Case:
    wrapper: str
    model: str


ON_ONE_HOST = [
    Case("DDP", "wide"),
    Case("DDP", "transformer"),
    Case("DDP", "deep"),
    Case("FSDP", "wide"),
    Case("FSDP", "transformer"),
]
ON_TWO_HOSTS = [Case("DDP", "slim"), Case("FSDP", "slim")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one-host", action="store_true", help="only that, which needs no root")
    parser.add_argument("--deadline", type=float, default=600, help="seconds for each launch")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="a folder")
    return parser.parse_args()


def measure(
    arguments: argparse.Namespace, start: Starter, ranks: int, layout: str, cases: list[Case]
) -> Iterator[list[str]]:
    works = [f"{case.wrapper} {case.model}" for case in cases]
    rounds: dict[str, list[list[float]]] = {work: [] for work in works}
    for _ in range(arguments.rounds):
        for row in launch(start, ranks, "ddp_rank.py", works, arguments.deadline):
            print(f"{layout}, {row['work']}: {row['ms']}", file=sys.stderr, flush=True)
            rounds[row["work"]].append(row["ms"])
    for work, times in rounds.items():
        if not times:
            yield [layout, work, "", "", "not finished"]
            continue
        ratios = [without / own for without, own in times]
        ratio = statistics.median(ratios)
        yield [
            layout,
            work,
            *(number_text(statistics.median(side)) for side in zip(*times)),
            f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
        ]


def main() -> None:
    arguments = parse_arguments()
    rows = list(measure(arguments, on_this_host, 2, "1 x 2", ON_ONE_HOST))
    if not arguments.one_host:
        with two_hosts() as start:
            rows += measure(arguments, start, 4, "2 x 2", ON_TWO_HOSTS)
    text = table(["hosts x ranks", "step", "Gloo, ms", "Perseus, ms", "speed"], rows)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "ddp.md").write_text(text)
    print(f"\n{text}\nThe table is in {arguments.output}")


if __name__ == "__main__":
    main()
