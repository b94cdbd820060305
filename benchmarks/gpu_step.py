"""Times a training step beside DDP on NCCL, at 1 and 4 lanes. Start a rank for each GPU."""

from __future__ import annotations

import os
import statistics
import time

import torch
import torch.distributed as dist

import perseus.torch.horovod as hvd
from gpu_sides import DDP, FP16, FP32, Step, finish, make_step, start
from workloads import MODELS

SIDES = (DDP, FP32, FP16)
TURNS = 7
SECONDS_PER_TURN = 0.1
WARM_UP_STEPS = 3


def milliseconds(steps: list[Step], device: torch.device) -> list[float]:
    """The median turn of each; the sides take turns."""

    def seconds_each(step: Step, count: int) -> float:
        """On the slowest rank. The GPU is idle afterwards, so the sides' NCCL calls never mix."""
        started = time.perf_counter()
        for _ in range(count):
            step()
        finish(device)
        own = torch.tensor((time.perf_counter() - started) / count)
        return float(hvd.allreduce(own, op=hvd.Max))

    for step in steps:
        seconds_each(step, WARM_UP_STEPS)
    counts = [max(1, int(SECONDS_PER_TURN / seconds_each(step, 1))) for step in steps]
    turns = [list(map(seconds_each, steps, counts)) for _ in range(TURNS)]
    return [statistics.median(times) * 1e3 for times in zip(*turns)]


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    device = start(__doc__)
    say(f"| model | lanes | {DDP}, ms | {FP32} | {FP16} |\n|---|---|---|---|---|")
    for lanes in (1, 4):
        hvd.barrier()
        hvd.shutdown()
        os.environ["PERSEUS_ALLREDUCE_STREAMS"] = str(lanes)
        hvd.init()
        for name in ("wide", "deep", "transformer") if device.type == "cuda" else ("deep",):
            steps = [make_step(MODELS[name], side, device) for side in SIDES]
            ddp, *ours = milliseconds(steps, device)
            cells = " | ".join(f"{each:.2f} ({ddp / each:.2f}x)" for each in ours)
            say(f"| {name} | {lanes} | {ddp:.2f} | {cells} |")
    hvd.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
