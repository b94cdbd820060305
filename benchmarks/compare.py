"""Runs Perseus and its peers in turn, then prints the ratios and draws them."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import plan
import report
from launching import launch


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 32])
    parser.add_argument("--rounds", type=int, default=5, help="at 2 ranks; other sizes get one")
    parser.add_argument("--works", nargs="+", default=[""], help="those that have one of these")
    parser.add_argument("--without", nargs="+", default=[], choices=plan.PEERS, metavar="PEER")
    parser.add_argument("--deadline", type=float, default=600, help="seconds for each launch")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="a folder")
    return parser.parse_args()


def find_missing(left_out: list[str]) -> dict[str, str]:
    """The peers that do not start here, and why."""
    wanted = (each for each in plan.OPTIONAL_PEERS.items() if each[0] not in left_out)
    return {peer: why for peer, stack in wanted if (why := stack.why_unable(peer)) is not None}


def main() -> None:
    arguments = parse_arguments()
    missing = find_missing(arguments.without) if 2 in arguments.ranks else {}
    results = report.Results()
    for ranks in arguments.ranks:
        for number, stack, planned, works in plan.launches(ranks, arguments.rounds):
            sides = [each for each in planned if each not in (*missing, *arguments.without)]
            chosen = [work for work in works if any(part in work for part in arguments.works)]
            if not (sides and chosen) or (sides == ["Perseus"] and len(planned) > 1):
                continue
            words = [",".join(sides), *chosen]
            for row in launch(stack.start, ranks, "measure.py", words, arguments.deadline):
                shown = ", ".join(f"{side} {value:.4g}" for side, value in row["values"].items())
                print(f"{ranks} ranks, {row['work']}: {shown}", file=sys.stderr, flush=True)
                results.add(ranks, row["work"], number, row["values"])

    text = report.tables(results, arguments.ranks)
    text += "".join(f"\n{peer} is left out: {why}\n" for peer, why in missing.items())
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.md").write_text(text)
    report.plot(results, arguments.ranks, arguments.output / "results.png")
    print(f"\n{text}\nThe tables and the plot are in {arguments.output}")


if __name__ == "__main__":
    main()
