"""Which side runs which work at which size, and the goals that the results are held against."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

# A result's key: the number of ranks, the work and the side.
Key = tuple[int, str, str]

SMALL_MESSAGES = ("allreduce 4 B", "allreduce 64 KiB", "allreduce 1 MiB")
MESSAGES = (*SMALL_MESSAGES, "allreduce 64 MiB")
STEPS = ("step wide", "step deep", "step transformer")
TENSORS = ("tensors 400", "tensors 4000")
MEMORY, IDLE, GROWTH = "memory wide", "idle", "growth 100000"

# Beyond this many ranks, the large workloads do not fit in an ordinary machine's memory.
MOST_RANKS_FOR_LARGE_WORK = 8


@dataclasses.dataclass(frozen=True)
class Goal:
    """Perseus is to be `ratio` times as fast as the best of `peers`."""

    peers: tuple[str, ...]
    ratio: float


_GOALS_AT_TWO_RANKS = {
    "allreduce 4 B": Goal(("Horovod",), 30),
    "allreduce 64 KiB": Goal(("Horovod",), 30),
    "allreduce 1 MiB": Goal(("MPI",), 1.2),
    "allreduce 64 MiB": Goal(("MPI",), 1.2),
    "step wide": Goal(("Horovod", "DDP"), 1.5),
    "step deep": Goal(("Horovod", "DDP"), 1.25),
    "step transformer": Goal(("Horovod", "DDP"), 1.25),
}


def goal(ranks: int, work: str) -> Goal:
    return _GOALS_AT_TWO_RANKS[work] if ranks == 2 else Goal(("Horovod", "DDP"), 1)


def timed_works(ranks: int) -> tuple[str, ...]:
    if ranks <= MOST_RANKS_FOR_LARGE_WORK:
        return (*MESSAGES, *STEPS)
    return (*SMALL_MESSAGES, "step slim", "step deep")


def launches(ranks: int, rounds: int) -> Iterator[tuple[int, str, tuple[str, ...]]]:
    """The round, the sides and the works of each mpirun."""
    for number in range(rounds if ranks == 2 else 1):
        yield number, "Perseus,DDP,MPI,alone", timed_works(ranks)
        # Its background thread keeps a core busy, which would slow the others down.
        yield number, "Horovod", timed_works(ranks)
    if ranks == 2:
        yield 0, "alone", (MEMORY,)
        yield 0, "DDP", (MEMORY, IDLE)
        yield 0, "Horovod", (MEMORY, IDLE, *TENSORS)
        yield 0, "Perseus", (MEMORY, IDLE, *TENSORS, GROWTH)
