"""Runs Perseus and its peers in turn, then prints the ratios and draws them."""

from __future__ import annotations

import argparse
import collections
import json
import os
import statistics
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


def launch(ranks: int, side: str, works: Iterable[str], deadline: float) -> dict[str, float]:
    """The works that were finished by the deadline. A wrong result stops the benchmark."""
    command = ["mpirun", "-np", str(ranks), sys.executable, str(HERE / "measure.py"), side, *works]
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
                raise SystemExit(f"{side} failed at {ranks} ranks:\n{output}{errors}")
        except subprocess.TimeoutExpired:
            process.terminate()  # mpirun ends its ranks
            output, _ = process.communicate()
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {row["work"]: row["value"] for row in rows}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 32])
    parser.add_argument("--rounds", type=int, default=9, help="at 2 ranks; other sizes get one")
    parser.add_argument("--deadline", type=float, default=180, help="seconds for each launch")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="a folder")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    samples: dict[plan.Key, list[float]] = collections.defaultdict(list)
    for ranks in arguments.ranks:
        launches = list(plan.launches(ranks))
        if ranks == 2:
            launches = launches * arguments.rounds + list(plan.footprint_launches())
        for side, works in launches:
            values = launch(ranks, side, works, arguments.deadline)
            shown = ", ".join(f"{work} {value:.4g}" for work, value in values.items())
            print(f"{ranks} ranks, {side}: {shown}", file=sys.stderr, flush=True)
            for work, value in values.items():
                samples[ranks, work, side].append(value)

    results = {key: statistics.median(values) for key, values in samples.items()}
    text = report.tables(results, arguments.ranks)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.md").write_text(text)
    report.plot(results, arguments.ranks, arguments.output / "results.png")
    print(f"\n{text}\nThe tables and the plot are in {arguments.output}")


if __name__ == "__main__":
    main()
