"""The libraries that are compared, behind one interface. Each runs at its defaults."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import nn


class Side:
    cannot: tuple[str, ...] = ()  # kinds of work

    def summer(self, tensor: torch.Tensor) -> Callable[[], object]:
        """A call that sums `tensor` over the ranks, in place."""
        raise NotImplementedError

    def distribute(self, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
        return model, optimizer

    def close(self) -> None:
        pass


class Alone(Side):
    """No communication: the limit for a training step."""

    cannot = ("allreduce",)


class RawMpi(Side):
    cannot = ("step",)

    def summer(self, tensor: torch.Tensor) -> Callable[[], object]:
        array = tensor.numpy()
        return lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array)


class HorovodApi(Side):
    def __init__(self, module: str) -> None:
        self.hvd = importlib.import_module(module)
        self.hvd.init()

    def summer(self, tensor: torch.Tensor) -> Callable[[], object]:
        hvd, name = self.hvd, f"{tensor.numel()} elements"  # a name lets Horovod use its cache
        return lambda: hvd.allreduce_(tensor, name=name, op=hvd.Sum)

    def distribute(self, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
        return model, self.hvd.DistributedOptimizer(optimizer, model.named_parameters())

    def close(self) -> None:
        self.hvd.shutdown()


class Ddp(Side):
    def __init__(self) -> None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        world = MPI.COMM_WORLD
        store = f"file://{os.environ['BENCHMARK_DIRECTORY']}/store"
        dist.init_process_group("gloo", store, rank=world.rank, world_size=world.size)

    def summer(self, tensor: torch.Tensor) -> Callable[[], object]:
        return lambda: dist.all_reduce(tensor)

    def distribute(self, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer

    def close(self) -> None:
        dist.destroy_process_group()


SIDES: dict[str, Callable[[], Side]] = {
    "Perseus": lambda: HorovodApi("perseus.torch.horovod"),
    "Horovod": lambda: HorovodApi("horovod.torch"),
    "DDP": Ddp,
    "MPI": RawMpi,
    "alone": Alone,
}
