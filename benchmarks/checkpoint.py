"""How long writing a checkpoint holds up training, beside one copy of the state in memory."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile

from launching import launch, on_this_host
from report import table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=400, help="of weights and momentum")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--saves", type=int, default=8, help="after the first")
    parser.add_argument("--seconds", type=float, default=4, help="between two saves")
    parser.add_argument("--folder", help="on the disk to be measured; by default TMPDIR")
    parser.add_argument("--deadline", type=float, default=600, help="seconds for the job")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        os.environ["PERSEUS_CHECKPOINT_DIR"] = folder
        os.environ["PERSEUS_CHECKPOINT_SECONDS"] = str(arguments.seconds)
        sizes = [str(arguments.megabytes), str(arguments.saves)]
        [figures] = launch(
            on_this_host, arguments.ranks, "checkpoint_rank.py", sizes, arguments.deadline
        )
    medians = {name: statistics.median(seconds) for name, seconds in figures.items()}
    copies = [each for name, each in medians.items() if name.startswith("one copy")]
    rows = [
        [name, str(len(figures[name])), f"{1000 * each:.1f}", *(f"{each / x:.2f}" for x in copies)]
        for name, each in medians.items()
    ]
    print(table(["what", "times", "median, ms", "in copies to new memory", "to used memory"], rows))


if __name__ == "__main__":
    main()
