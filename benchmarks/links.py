"""Each transport beside the fastest peer, between hosts whose links are limited both ways."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

from launching import launch
from networks import switched_hosts
from report import number_text, table

TRANSPORTS = ("tcp", "mpi")


@dataclasses.dataclass(frozen=True)
class Setup:
    hosts: int
    megabits: int
    works: tuple[str, ...]

    def __str__(self) -> str:
        rate = f"{self.megabits // 1000} G" if self.megabits >= 1000 else f"{self.megabits} M"
        return f"{self.hosts} at {rate}bit/s"


_SUMS = tuple(f"{kind} {size}" for kind in ("allreduce", "busy") for size in ("4 B", "64 MiB"))
_STEPS = ("step FP16", "step FP32")
SETUPS = (Setup(2, 10_000, (*_SUMS, *_STEPS)), Setup(4, 500, _STEPS), Setup(8, 250, _STEPS))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[each.hosts for each in SETUPS])
    parser.add_argument("--transports", nargs="+", default=TRANSPORTS)
    parser.add_argument("--only", default="", help="the works that have this in their names")
    parser.add_argument("--rounds", type=int, default=3, help="on 2 hosts; more hosts get one")
    parser.add_argument("--deadline", type=float, default=900, help="seconds for each launch")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="a folder")
    return parser.parse_args()


def _cells(rounds: list[dict[str, float]]) -> list[str]:
    """Of one transport: its time, the fastest peer's, and their ratio round by round."""
    if not rounds:
        return ["", "", "not finished"]
    medians = {side: statistics.median(each[side] for each in rounds) for side in rounds[0]}
    peer = min(medians.keys() - {"Perseus"}, key=medians.__getitem__)
    ratios = [each[peer] / each["Perseus"] for each in rounds]
    peers = (f"{side} {number_text(ms)}" for side, ms in medians.items() if side != "Perseus")
    speed = f"{statistics.median(ratios):.2f}x {peer}"
    if len(ratios) > 1:
        speed += f" ({min(ratios):.2f} to {max(ratios):.2f})"
    return [number_text(medians["Perseus"]), ", ".join(peers), speed]


def measure(arguments: argparse.Namespace, setup: Setup) -> Iterator[list[str]]:
    works = [work for work in setup.works if arguments.only in work]
    found: dict[tuple[str, str], list[dict[str, float]]] = collections.defaultdict(list)
    words = [",".join(arguments.transports), *works]
    rounds = arguments.rounds if setup.hosts == 2 else 1
    with switched_hosts(setup.hosts, setup.megabits) as start:
        for _ in range(rounds if works else 0):
            for row in launch(start, setup.hosts, "links_rank.py", words, arguments.deadline):
                print(f"{setup}: {row}", file=sys.stderr, flush=True)
                found[row["work"], row["transport"]].append(row["ms"])
    for work in works:
        for transport in arguments.transports:
            yield [str(setup), work, transport, *_cells(found[work, transport])]


def main() -> None:
    arguments = parse_arguments()
    setups = [each for each in SETUPS if each.hosts in arguments.hosts]
    rows = [row for setup in setups for row in measure(arguments, setup)]
    text = table(["hosts", "work", "transport", "Perseus, ms", "peers, ms", "speed"], rows)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "links.md").write_text(text)
    print(f"\n{text}\nThe table is in {arguments.output}")


if __name__ == "__main__":
    main()
