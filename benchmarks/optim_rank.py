"""One rank: `optim_rank.py time` or `optim_rank.py state`. Rank 0 prints a line of JSON."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import mse_loss

import perseus.torch.horovod as hvd
from perseus.torch.optim import ShardedOptimizer, fused_step
from sides import Ddp
from timing import WORLD, Call, largest, milliseconds, tell
from workloads import MODELS

WORKLOAD = MODELS["wide"]
CHECKED_STEPS, WARM_STEPS = 2, 37
OPTIONS: dict[str, Any] = {"lr": 1e-4, "eps": 1e-4}


def make_step(model: nn.Module, optimizer: Any, ranks: range) -> Call:
    inputs, targets = map(torch.cat, zip(*map(WORKLOAD.batch, ranks)))

    def step() -> None:
        optimizer.zero_grad()
        mse_loss(model(inputs), targets).backward()
        optimizer.step()

    return step


# The variable holds for a whole job, and all sides have to take turns in one.
choose_fused_step, fused_step.choose = fused_step.choose, lambda optimizer, fuses: None


def build(side: str) -> tuple[nn.Module, Any]:
    model = WORKLOAD.build()
    if side == "DDP with ZeRO":
        model, _ = stock.distribute(model, None)
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **OPTIONS)
    plain = torch.optim.AdamW(model.parameters(), **OPTIONS)
    if "fused" in side:
        choose_fused_step(plain, True)
    distribute = ShardedOptimizer if side.startswith("sharded") else hvd.DistributedOptimizer
    return model, distribute(plain, model.named_parameters())


def time_sides() -> None:
    reference = WORKLOAD.build()
    step = make_step(
        reference, torch.optim.AdamW(reference.parameters(), **OPTIONS), range(WORLD.size)
    )
    for _ in range(CHECKED_STEPS):
        step()
    steps = {}
    for side in ("unsharded", "sharded", "DDP with ZeRO", "fused", "sharded and fused"):
        model, optimizer = build(side)
        steps[side] = make_step(model, optimizer, range(WORLD.rank, WORLD.rank + 1))
        for _ in range(CHECKED_STEPS):
            steps[side]()
        torch.testing.assert_close(
            list(model.parameters()), list(reference.parameters()), rtol=0, atol=1e-6
        )
        for _ in range(0 if "DDP" in side else WARM_STEPS):
            steps[side]()
    tell(**dict(zip(steps, milliseconds(list(steps.values())))))


def measure_state() -> None:
    model, optimizer = build("sharded")
    make_step(model, optimizer, range(WORLD.rank, WORLD.rank + 1))()
    tensors = [each for state in optimizer.state.values() for each in state.values()]
    own = sum(each.untyped_storage().nbytes() for each in tensors)
    tell(share=largest(own) / (2 * sum(each.nbytes for each in model.parameters())))


if __name__ == "__main__":
    hvd.init()
    stock = Ddp()
    time_sides() if sys.argv[1] == "time" else measure_state()
    stock.close()
