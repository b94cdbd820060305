"""Runs Perseus and its peers in turn, then prints the ratios and draws them."""

from __future__ import annotations

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import plan
import report

HERE = Path(__file__).parent

# One thread a rank, and a heap that keeps its pages: page faults would drown everything else.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4294967296",
}


def launch(
    ranks: int, sides: str, works: Iterable[str], deadline: float
) -> dict[str, dict[str, float]]:
    """By work and side, what was finished by the deadline. A wrong result stops the benchmark."""
    command = ["mpirun", "-np", str(ranks), sys.executable, str(HERE / "measure.py"), sides, *works]
    with tempfile.TemporaryDirectory() as directory:
        process = subprocess.Popen(
            command,
            env={**os.environ, **ENVIRONMENT, "BENCHMARK_DIRECTORY": directory},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            output, errors = process.communicate(timeout=deadline)
            if process.returncode:
                raise SystemExit(f"{sides} failed at {ranks} ranks:\n{output}{errors}")
        except subprocess.TimeoutExpired:
            process.terminate()  # mpirun ends its ranks
            output, _ = process.communicate()
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {row["work"]: row["values"] for row in rows}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 32])
    parser.add_argument("--rounds", type=int, default=5, help="at 2 ranks; other sizes get one")
    parser.add_argument("--deadline", type=float, default=600, help="seconds for each launch")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="a folder")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    results: dict[plan.Key, dict[int, float]] = collections.defaultdict(dict)
    for ranks in arguments.ranks:
        for number, sides, works in plan.launches(ranks, arguments.rounds):
            for work, values in launch(ranks, sides, works, arguments.deadline).items():
                shown = ", ".join(f"{side} {value:.4g}" for side, value in values.items())
                print(f"{ranks} ranks, {work}: {shown}", file=sys.stderr, flush=True)
                for side, value in values.items():
                    results[ranks, work, side][number] = value

    text = report.tables(results, arguments.ranks)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.md").write_text(text)
    report.plot(results, arguments.ranks, arguments.output / "results.png")
    print(f"\n{text}\nThe tables and the plot are in {arguments.output}")


if __name__ == "__main__":
    main()
