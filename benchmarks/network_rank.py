"""One rank on two hosts: `network_rank.py step ENTRY...` or `accuracy SEEDS ENTRY...`."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from network_plan import ENTRIES, Entry
from sides import Alone, Ddp, HorovodApi, Perseus, Side
from timing import largest, tell, turn
from training import Training

TURNS, STEPS_PER_TURN = 2, 8  # with the untimed ones, whole cycles of accumulation


def open_side(entry: Entry) -> Side:
    if entry.library == "Perseus":
        return Perseus(entry.variables)
    if entry.library == "Horovod":
        return HorovodApi("horovod.torch", entry.fp16)
    return Ddp(entry.fp16) if entry.library == "DDP" else Alone()


def bytes_sent() -> int:
    """By this host, on both links, with the headers that the kernel counts."""
    counters = Path("/sys/class/net").glob("eth*/statistics/tx_bytes")
    return sum(int(counter.read_text()) for counter in counters)


def time_entry(name: str, side: Side) -> None:
    training = Training(side, "slim")
    run = training.ready(ENTRIES[name].tolerance)
    before = bytes_sent()
    largest(0)
    seconds = statistics.mean(turn(run, STEPS_PER_TURN) for _ in range(TURNS))
    megabytes = largest(bytes_sent() - before) / (TURNS * (STEPS_PER_TURN + 1)) / 1e6
    if not isinstance(side, Alone):
        training.check_that_ranks_agree()
    tell(entry=name, ms=seconds * 1e3, MB=megabytes)


def step(*names: str) -> None:
    for name in names:
        with contextlib.closing(open_side(ENTRIES[name])) as side:
            time_entry(name, side)
        gc.collect()


def train_example(seed: int, checkpoint: Path) -> float | None:
    """Percent of the held-out images, as the example prints it on rank 0."""
    import train_digits

    sys.argv[1:] = [f"--seed={seed}", f"--checkpoint={checkpoint}"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        train_digits.main()
    found = re.search(r"([\d.]+)%", output.getvalue())
    return float(found[1]) if found else None


def accuracy(seeds: str, *names: str) -> None:
    for name in names:
        side = open_side(ENTRIES[name])
        for seed in range(int(seeds)):
            checkpoint = Path(os.environ["BENCHMARK_DIRECTORY"], f"{name} {seed}.pt")
            tell(entry=name, percent=train_example(seed, checkpoint))
        side.close()


if __name__ == "__main__":
    work: Callable[..., None] = step if sys.argv[1] == "step" else accuracy
    work(*sys.argv[2:])
