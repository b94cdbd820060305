"""faulty_program FOLDER SEED FAULT: checks every result for ever, and commits FAULT on SIGUSR2.

Each rank writes its process id once it is under way, and later how it ended and when.
"""

import itertools
import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch

import perseus.torch.horovod as hvd

FAULTS = {
    "raise": lambda: 1 / 0,
    "exit 0": lambda: sys.exit(0),
    "exit 3": lambda: sys.exit(3),
    "vanish": lambda: os._exit(0),
}


def record(folder, what, rank, **facts):
    draft = Path(folder, f"draft.{what}.{rank}")
    draft.write_text(json.dumps({"time": time.monotonic(), **facts}))
    draft.rename(Path(folder, f"{what}.{rank}"))


def is_step_right(step, dice, optimizer, weights):
    """Rank r gives base + r. The numbers are small and whole, so every format is exact."""
    rank, size = hvd.rank(), hvd.size()
    base = (torch.arange(dice.choice([1, 1000, 300_000])) + step).remainder(7).float()
    total = size * base + size * (size - 1) // 2
    # The optimizer goes first: its first use imports modules, where torch would swallow a fault.
    kind = dice.randrange(5) if step else 4
    if kind == 0:
        return torch.equal(hvd.allreduce(base + rank, op=hvd.Sum), total)
    if kind == 1:
        handles = [hvd.allreduce_async(base + rank, op=hvd.Sum) for _ in range(6)]
        return all(torch.equal(hvd.synchronize(each), total) for each in handles)
    if kind == 2:
        return torch.equal(hvd.allgather(base + rank), torch.cat([base + r for r in range(size)]))
    if kind == 3:
        return torch.equal(hvd.broadcast(base + rank, step % size), base + step % size)
    optimizer.zero_grad()
    sum(each.sum() * (rank + step % 3) for each in weights).backward()
    optimizer.step()
    mean = (size - 1) / 2 + step % 3
    return all(torch.allclose(each.grad, torch.tensor(mean)) for each in weights)


def main(folder, seed, fault):
    hvd.init()
    rank, dice = hvd.rank(), random.Random(seed)

    def commit(*_):
        record(folder, "fault", rank)
        FAULTS[fault]()

    signal.signal(signal.SIGUSR2, commit)
    weights = [torch.zeros(300_000, requires_grad=True) for _ in range(3)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, 0.1))
    try:
        for step in itertools.count():
            if not is_step_right(step, dice, optimizer, weights):
                record(folder, "wrong", rank, step=step)
            if step == 3:
                record(folder, "ready", rank, pid=os.getpid())
    except hvd.HorovodInternalError as error:
        record(folder, "error", rank, text=str(error), failure=error.failure.to_json())
        raise


if __name__ == "__main__":
    main(*sys.argv[1:])
