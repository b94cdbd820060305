"""Times this checkout beside an earlier commit. Both jobs stay up, and take short turns."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any

from launching import ENVIRONMENT

ROOT = Path(__file__).resolve().parents[1]
SECONDS_PER_TURN = 0.15
WORKS = [
    *(f"allreduce {size}" for size in ("4 B", "64 KiB", "1 MiB", "64 MiB")),
    "tensors 400",
    *(f"{kind} {model}" for kind in ("step", "ddp") for model in ("wide", "deep", "transformer")),
    *(f"{kind} {model}" for kind in ("clipped", "sharded") for model in ("deep", "transformer")),
]


class Job:
    """Its ranks sleep between requests."""

    def __init__(self, source: Path, ranks: int, folder: str, variables: list[str]) -> None:
        folder = tempfile.mkdtemp(dir=folder)
        paths = {"PYTHONPATH": str(source), "BENCHMARK_DIRECTORY": folder}
        environment = {**os.environ, **ENVIRONMENT, **paths}
        program = [sys.executable, str(ROOT / "benchmarks/release_rank.py"), f"{folder}/socket"]
        with Listener(f"{folder}/socket", backlog=ranks) as listener:
            command = ["mpirun", "-np", str(ranks), "env", *variables, *program]
            self._process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
            self._ranks: list[Connection] = [listener.accept() for _ in range(ranks)]

    def ask(self, request: object) -> Any:
        for rank in self._ranks:
            rank.send(request)
        return max(rank.recv() for rank in self._ranks)

    def close(self) -> None:
        for rank in self._ranks:
            rank.close()
        self._process.wait()


def build(commit: str) -> Path:
    name = subprocess.check_output(["git", "rev-parse", commit], cwd=ROOT, text=True).strip()
    target = ROOT / "build/benchmark" / f"{name}-{sys.implementation.cache_tag}"
    if not target.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run([*pip, str(target), f"git+{ROOT.as_uri()}@{name}"], check=True)
    return target


def compare(jobs: list[Job], work: str, turns: int) -> str:
    count = max(int(SECONDS_PER_TURN / max(job.ask(work) for job in jobs)), 2)
    pairs = [[job.ask(count) for job in jobs] for _ in range(turns)]
    earlier, now = (statistics.median(times) * 1e3 for times in zip(*pairs))
    low, speed, high = statistics.quantiles(first / second for first, second in pairs)
    return f"| {work} | {earlier:.3g} | {now:.3g} | {speed:.2f}x ({low:.2f} to {high:.2f}) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", help='or "." for this checkout')
    parser.add_argument("--set", nargs="+", default=[], help="NAME=VALUE, for the second job only")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--turns", type=int, default=31)
    parser.add_argument("--works", nargs="+", default=WORKS)
    arguments = parser.parse_args()
    earlier = ROOT if arguments.commit == "." else build(arguments.commit)
    print("| work, ms | earlier | now | speed, with its quartiles |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        jobs = [
            Job(earlier, arguments.ranks, folder, []),
            Job(ROOT, arguments.ranks, folder, arguments.set),
        ]
        for work in arguments.works:
            print(compare(jobs, work, arguments.turns), flush=True)
        for job in jobs:
            job.close()


if __name__ == "__main__":
    main()
