"""What the GPU benchmarks share: a rank's start, and a training step on each side."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

import perseus.torch.horovod as hvd
from workloads import Model

Step = Callable[[], None]

ALONE, DDP, FP32, FP16 = "no reduction", "DDP", "Perseus, FP32", "Perseus, FP16"

# With these NCCL takes ranks on one GPU for different hosts. NVIDIA does not support that.
_AS_IF_ON_HOSTS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
}


def start(description: str | None) -> torch.device:
    """Reads the command line, and starts Perseus's job and torch's group, on one host."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rehearse", action="store_true", help="briefly, on the host and Gloo")
    device, backend = torch.device("cpu"), "gloo"
    is_rehearsal = parser.parse_args().rehearse
    os.environ.update(PERSEUS_ALLREDUCE_DTYPE="1", GLOO_SOCKET_IFNAME="lo")
    if not is_rehearsal:
        os.environ["PERSEUS_GPU_TRANSPORT"] = "nccl"
    hvd.init()
    if is_rehearsal and hvd.rank() == 0:
        print("A rehearsal on the host: these figures say nothing about a GPU.")
    if not is_rehearsal:
        device, backend = torch.device("cuda", hvd.rank() % torch.cuda.device_count()), "nccl"
        torch.cuda.set_device(device)
        if shares(device):
            os.environ.update(_AS_IF_ON_HOSTS, NCCL_HOSTID=f"perseus-{hvd.rank()}")
    store = f"file://{os.environ['BENCHMARK_DIRECTORY']}/store-{hvd.broadcast_object(os.getpid())}"
    dist.init_process_group(backend, store, rank=hvd.rank(), world_size=hvd.size())
    return device


def shares(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.device_count() < hvd.size()


def finish(device: torch.device) -> None:
    """Returns when the device has done all its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def make_step(work: Model, side: str, device: torch.device) -> Step:
    model = work.build().to(device)
    inputs, targets = (tensor.to(device) for tensor in work.batch(hvd.rank()))
    optimizer: Any = torch.optim.SGD(model.parameters(), lr=0.01)
    if side == DDP:
        with mock.patch.dict(os.environ, PERSEUS_USE_DDP_LAUNCHER="0"):
            model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif side != ALONE:
        compression = hvd.Compression.fp16 if side == FP16 else hvd.Compression.none
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    return step
