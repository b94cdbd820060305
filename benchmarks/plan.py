"""Which side runs which work at which size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from stacks import INTEL_MPI, MPICH, OPEN_MPI, Stack

# A result's key: the number of ranks, the work and the side.
Key = tuple[int, str, str]

SMALL_MESSAGES = ("allreduce 4 B", "allreduce 64 KiB", "allreduce 1 MiB")
MESSAGES = (*SMALL_MESSAGES, "allreduce 64 MiB")
STEPS = ("step wide", "step deep", "step transformer")
TENSORS = ("tensors 400", "tensors 4000")
MEMORY, IDLE, GROWTH = "memory wide", "idle", "growth 100000"

# Beyond this many ranks, the large workloads do not fit in an ordinary machine's memory.
MOST_RANKS_FOR_LARGE_WORK = 8

PEERS = ("Horovod", "DDP", "MPICH", "Open MPI", "Intel MPI", "DeepSpeed")
LIMIT = "barrier"
# Those that a machine may lack. They spin, so they are measured with a core for each rank only.
OPTIONAL_PEERS = {"Open MPI": OPEN_MPI, "DeepSpeed": OPEN_MPI, "Intel MPI": INTEL_MPI}


class Launch(NamedTuple):
    round: int
    stack: Stack
    sides: tuple[str, ...]
    works: tuple[str, ...]


def timed_works(ranks: int) -> tuple[str, ...]:
    if ranks <= MOST_RANKS_FOR_LARGE_WORK:
        return (*MESSAGES, *STEPS)
    return (*SMALL_MESSAGES, "step slim", "step deep")


def launches(ranks: int, rounds: int) -> Iterator[Launch]:
    works = timed_works(ranks)
    for number in range(rounds if ranks == 2 else 1):
        yield Launch(number, MPICH, ("Perseus", "DDP", "MPICH", LIMIT), works)
        # Its background thread keeps a core busy, which would slow the others down.
        yield Launch(number, MPICH, ("Horovod",), works)
        if ranks == 2:
            yield Launch(number, OPEN_MPI, ("Perseus", "Open MPI", "DeepSpeed"), MESSAGES)
            yield Launch(number, INTEL_MPI, ("Perseus", "Intel MPI"), MESSAGES)
    if ranks == 2:
        yield Launch(0, MPICH, (LIMIT,), (MEMORY,))
        yield Launch(0, MPICH, ("DDP",), (MEMORY, IDLE))
        yield Launch(0, MPICH, ("Horovod",), (MEMORY, IDLE, *TENSORS))
        yield Launch(0, MPICH, ("Perseus",), (MEMORY, IDLE, *TENSORS, GROWTH))
