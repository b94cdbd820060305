"""One rank: `gpu_simulation_rank.py MODEL LINK`. Rank 0 prints a line of JSON for each turn."""

from __future__ import annotations

import os
import sys
import time
from typing import NamedTuple
from unittest import mock

import torch

import perseus.torch.horovod as hvd
from gpu_simulation_ddp import DdpSchedule
from gpu_simulation_device import Device
from gpu_simulation_plan import LINKS, Link
from gpu_simulation_training import build, forward_and_backward
from perseus.torch import cuda
from support import gpu
from timing import WORLD, Call, largest, tell

TUNING_STEPS = 35
TURNS, STEPS_PER_TURN = 3, 5


class Side(NamedTuple):
    step: Call
    device: Device

    def milliseconds(self, steps: int) -> float:
        """For one step, on the slower rank."""
        WORLD.Barrier()
        started = time.perf_counter()
        for _ in range(steps):
            self.step()
        self.device.synchronize()
        return largest((time.perf_counter() - started) / steps * 1e3)


def start_job(link: Link) -> None:
    hosts = list(range(WORLD.size)) if link.hosts > 1 else None
    variables = gpu.variables(hosts=hosts, rdma=link.is_rdma, **link.stand_in_options())
    # The check's kernels would run on the CPU, and read weights that were never written.
    os.environ.update(variables, PERSEUS_REPLICA_CHECK="off")
    gpu.pretend_hosts(variables["TEST_GPU"])
    hvd.init()
    gpu.use(variables["TEST_GPU"], WORLD.rank, WORLD.size)
    rank = WORLD.rank
    gpu.set_stand_in(host=rank if hosts else 0)
    # What Perseus tells other ranks is in host tensors of other types, which must really travel.
    mock.patch.object(
        cuda, "device_of", lambda tensor: rank if tensor.dtype is torch.float32 else None
    ).start()


def perseus_side(name: str) -> Side:
    device = Device(WORLD.rank)
    model, plain = build(name, device)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters())

    def step() -> None:
        optimizer.zero_grad()
        forward_and_backward(model)
        optimizer.step()

    return Side(step, device)


def ddp_side(name: str) -> Side:
    """On another GPU, since NCCL may refuse a second launching thread on Perseus's."""
    device = Device(WORLD.size + WORLD.rank)
    model, optimizer = build(name, device)
    schedule = DdpSchedule(model, device)

    def step() -> None:
        optimizer.zero_grad()
        schedule.forward_and_backward()
        optimizer.step()

    return Side(step, device)


def main() -> None:
    name, link = sys.argv[1:]
    start_job(LINKS[link])
    ddp, perseus = ddp_side(name), perseus_side(name)
    ddp.milliseconds(1)
    perseus.milliseconds(TUNING_STEPS)
    for _ in range(TURNS):
        tell(ddp=ddp.milliseconds(STEPS_PER_TURN), perseus=perseus.milliseconds(STEPS_PER_TURN))
    hvd.shutdown()
    gpu.require_no_violations()


if __name__ == "__main__":
    main()
