"""A simulation of training steps on GPUs: hvd.DistributedOptimizer beside DDP's schedule.

Two ranks run Perseus itself on the stand-in for CUDA and NCCL, whose kernels and collectives only
take time. The sides take turns. It compares schedules, and is no measurement of any GPU.
"""

from __future__ import annotations

import argparse
import statistics
import sys

import gpu_simulation_plan as plan
from launching import launch, on_this_host
from report import table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=plan.TRAININGS, action="append")
    parser.add_argument("--link", choices=plan.LINKS, action="append")
    parser.add_argument("--deadline", type=float, default=120, help="seconds for each launch")
    arguments = parser.parse_args()
    rows = []
    for model in arguments.model or plan.TRAININGS:
        for link in arguments.link or plan.LINKS:
            turns = launch(
                on_this_host, 2, "gpu_simulation_rank.py", [model, link], arguments.deadline
            )
            if not turns:
                raise SystemExit(f"{model} on {link} has ended no turn in {arguments.deadline:g} s")
            print(model, link, *turns, sep="\n  ", file=sys.stderr, flush=True)
            ddp, own = (statistics.median(x[side] for x in turns) for side in ("ddp", "perseus"))
            rows.append([model, link, f"{ddp:.1f}", f"{own:.1f}", f"{ddp / own:.3f}x"])
    print(table(["model", "link", "DDP, ms", "Perseus, ms", "ratio"], rows))


if __name__ == "__main__":
    main()
