"""One rank of a launch: `measure.py SIDE,SIDE... WORK...`. Rank 0 prints JSON lines.

A work is a kind and an argument, as in "allreduce 1 MiB" or "step wide". Every result is checked
before it is timed.
"""

from __future__ import annotations

import gc
import sys
import time
from pathlib import Path
from typing import Any

import torch

from sides import SIDES, Alone, Side
from timing import WORLD, Call, largest, milliseconds, tell
from training import Training
from workloads import EXACT, MESSAGE_BYTES


def resident_mebibytes() -> float:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmRSS"].split()[0]) / 1024


def allreduce(side: Side, size: str) -> Call:
    pattern = (torch.arange(MESSAGE_BYTES[size] // 4) % 251 + 1).float()
    tensor = pattern * (WORLD.rank + 1)
    call = side.summer(tensor)
    call()
    if not torch.equal(tensor, pattern * sum(range(1, WORLD.size + 1))):
        raise AssertionError(f"wrong sum of {size}")
    tensor.zero_()  # which stays finite however often it is summed
    return call


def step(side: Side, name: str) -> Call:
    return Training(side, name).ready(None if isinstance(side, Alone) else EXACT)


def tensors(side: Any, count: str) -> Call:
    """Many small tensors that are all in flight at once."""
    hvd = side.hvd
    named = [(f"tensor {i}", torch.full((64,), float(i + WORLD.rank))) for i in range(int(count))]

    def run() -> None:
        for handle in [hvd.allreduce_async_(tensor, name=name) for name, tensor in named]:
            hvd.synchronize(handle)

    run()
    means = torch.arange(len(named)) + (WORLD.size - 1) / 2
    torch.testing.assert_close(torch.stack([tensor[0] for _, tensor in named]), means)
    return run


def idle(side: Side, _: str) -> float:
    """Percent of a core."""
    side.summer(torch.zeros(1))()
    seconds, before = 3, time.process_time()
    time.sleep(seconds)
    return largest((time.process_time() - before) / seconds * 100)


def memory(side: Side, name: str) -> float:
    """Resident MiB while training. Only meaningful as the first work of a process."""
    run = Training(side, name).ready(None)
    for _ in range(5):
        run()
    return largest(resident_mebibytes())


def growth(side: Any, count: str) -> float:
    """Resident MiB gained over many operations, none of whose names ever repeats."""
    hvd, tensor = side.hvd, torch.zeros(256)

    def run(first: int, last: int) -> float:
        for i in range(first, last, 2):
            handle = hvd.allreduce_async(tensor, name=f"operation {i}")
            hvd.allreduce(tensor)
            hvd.synchronize(handle)
        return resident_mebibytes()

    settled = run(-2000, 0)
    return largest(run(0, int(count)) - settled)


TIMED = {kind.__name__: kind for kind in (allreduce, step, tensors)}
COUNTED = {kind.__name__: kind for kind in (idle, memory, growth)}


def main(side_names: str, *works: str) -> None:
    sides = {name: SIDES[name]() for name in side_names.split(",")}
    for work in works:
        kind, _, argument = work.partition(" ")
        able = {name: side for name, side in sides.items() if kind not in side.cannot}
        if kind in TIMED:
            values = milliseconds([TIMED[kind](side, argument) for side in able.values()])
        else:
            values = [COUNTED[kind](side, argument) for side in able.values()]
        if kind == "tensors":
            values = [value * 1e3 / int(argument) for value in values]  # microseconds for each
        gc.collect()
        tell(work=work, values=dict(zip(able, values)))
    for side in sides.values():
        side.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
