"""The core with threads as ranks, over real TCP: the cost of a step, and what a rank holds."""

from __future__ import annotations

import argparse
import json
import subprocess
from pathlib import Path

from report import number_text, table

ROWS = {
    "control messages": "control messages to and from rank 0, a step",
    "control time": "CPU time of rank 0's control thread, ms a step",
    "step": "time of a step, with all ranks on this machine's cores, s",
    "messages": "messages with tensors from a host, a step",
    "MB": "MB from a host, a step",
    "descriptors of rank 0": "descriptors of rank 0",
    "descriptors": "descriptors of any other rank, at most",
    "MiB": "resident MiB a rank, with its tensors",
    "most MiB": "MiB a rank if all its buffers were in use",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[8, 32, 128], help="powers of 2")
    parser.add_argument("--ranks-each", type=int, default=8)
    parser.add_argument("--alltoall", action="store_true", help="before descriptors are counted")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), help="a folder")
    arguments = parser.parse_args()
    rest = [str(arguments.ranks_each), *["alltoall"] * arguments.alltoall]
    runs = [
        json.loads(subprocess.check_output(["build/core-scale/scale", str(hosts), *rest]))
        for hosts in arguments.hosts
    ]
    rows = [[label, *(number_text(run[key]) for run in runs)] for key, label in ROWS.items()]
    text = table(["hosts", *map(str, arguments.hosts)], rows)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "scale.md").write_text(text)
    print(f"{text}\nThe table is in {arguments.output}")


if __name__ == "__main__":
    main()
