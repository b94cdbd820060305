"""From the kill of a worker to the survivors' next finished step."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from launching import ENVIRONMENT
from report import table

WORKERS = 4


def recoveries(model: str, victim: int, deadline: float) -> list[float]:
    """Of one job, which loses a worker, and then another."""
    hosts = ",".join(f"127.0.0.{index + 1}" for index in range(WORKERS))
    flags = ["-np", str(WORKERS), "--min-np", "1", "-H", hosts, "--no-prefix"]
    with tempfile.TemporaryDirectory() as folder:
        rank = [
            sys.executable,
            str(Path(__file__).with_name("elastic_rank.py")),
            model,
            str(victim),
            folder,
        ]
        job = subprocess.run(
            [sys.executable, "-m", "perseus.launch", *flags, *rank],
            env={**os.environ, **ENVIRONMENT},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=deadline,
        )
    if job.returncode:
        raise SystemExit(f"the job failed:\n{job.stdout}{job.stderr}")
    return [json.loads(line)["seconds"] for line in job.stdout.splitlines() if line[:1] == "{"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--deadline", type=float, default=300, help="seconds for each job")
    arguments = parser.parse_args()
    rows = []
    for model in ("deep", "slim"):
        for victim in (0, 1):
            seconds = [
                s
                for _ in range(arguments.rounds)
                for s in recoveries(model, victim, arguments.deadline)
            ]
            figures = [f"{each:.2f}" for each in (statistics.median(seconds), max(seconds))]
            rows.append([model, f"rank {victim}", str(len(seconds)), *figures])
    print(table(["model", "killed", "kills", "median, s", "longest, s"], rows))


if __name__ == "__main__":
    main()
