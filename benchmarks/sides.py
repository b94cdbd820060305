"""The libraries that are compared, behind one interface. Each starts at its defaults."""

from __future__ import annotations

import importlib
import itertools
import os
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from timing import CROWDED, largest

_meetings = itertools.count()


class Side:
    cannot: tuple[str, ...] = ()  # kinds of work
    warm_steps = 0  # beyond the two that every side gets

    def summer(self, tensor: torch.Tensor) -> Callable[[], object]:
        """A call that sums `tensor` over the ranks, in place."""
        raise NotImplementedError

    def distribute(self, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
        return model, optimizer

    def finish(self, optimizer: Any) -> None:
        """Ends the training with the same weights on all ranks."""

    def close(self) -> None:
        pass


class Alone(Side):
    """No communication."""

    cannot = ("allreduce",)


class Barrier(Alone):
    """The ranks wait for each other before the update, as they must: the limit for a step."""

    def distribute(self, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
        def wait(*_: object) -> None:
            largest(0) if CROWDED else MPI.COMM_WORLD.Barrier()

        optimizer.register_step_pre_hook(wait)
        return model, optimizer


class RawMpi(Side):
    cannot = ("step",)

    def __init__(self, vendor: str | None = None) -> None:
        if vendor and (loaded := MPI.get_vendor()[0]) != vendor:
            raise RuntimeError(f"mpi4py has loaded {loaded}, not {vendor}")

    def summer(self, tensor: torch.Tensor) -> Callable[[], object]:
        array = tensor.numpy()
        return lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array)


class DeepSpeed(Side):
    """The operator behind its `inference_all_reduce`, with none of its Python around it."""

    cannot = ("step",)

    def __init__(self) -> None:
        builders = importlib.import_module("deepspeed.ops.op_builder.cpu")
        library, world = builders.ShareMemCommBuilder().load(verbose=False), MPI.COMM_WORLD
        name = world.bcast(secrets.token_hex(8))
        with mock.patch.dict(os.environ, LOCAL_SIZE=str(world.size), MASTER_PORT=name):
            library.initialize(world.size, world.rank)
        world.Barrier()
        for file in Path("/dev/shm").glob(f"deepspeed_*_{name}_{world.rank}"):
            file.unlink()  # which it never does

    def summer(self, tensor: torch.Tensor) -> Callable[[], object]:
        operator = torch.ops.deepspeed.inference_all_reduce_.default
        return lambda: operator(tensor)


class HorovodApi(Side):
    def __init__(self, module: str, fp16: bool = False) -> None:
        self.hvd = importlib.import_module(module)
        self.hvd.init()
        self._compression = self.hvd.Compression.fp16 if fp16 else self.hvd.Compression.none

    def summer(self, tensor: torch.Tensor) -> Callable[[], object]:
        hvd, name = self.hvd, f"{tensor.numel()} elements"  # a name lets Horovod use its cache
        return lambda: hvd.allreduce_(tensor, name=name, op=hvd.Sum)

    def distribute(self, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
        names = model.named_parameters()
        return model, self.hvd.DistributedOptimizer(optimizer, names, self._compression)

    def close(self) -> None:
        self.hvd.shutdown()


class Perseus(HorovodApi):
    """Only one at a time, since the variables are those of the whole job."""

    warm_steps = 37  # the most that tuning takes

    def __init__(self, variables: Mapping[str, str] | None = None) -> None:
        with mock.patch.dict(os.environ, variables or {}):
            super().__init__("perseus.torch.horovod")

    def finish(self, optimizer: Any) -> None:
        importlib.import_module("perseus.torch.optim").synchronize_weights(optimizer)


class Ddp(Side):
    def __init__(self, fp16: bool = False) -> None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        world, self._fp16 = MPI.COMM_WORLD, fp16
        store = f"file://{os.environ['BENCHMARK_DIRECTORY']}/store-{next(_meetings)}"
        dist.init_process_group("gloo", store, rank=world.rank, world_size=world.size)

    def summer(self, tensor: torch.Tensor) -> Callable[[], object]:
        return lambda: dist.all_reduce(tensor)

    def _wrap(self, model: nn.Module, **options: Any) -> DistributedDataParallel:
        with mock.patch.dict(os.environ, PERSEUS_USE_DDP_LAUNCHER="0"):
            return DistributedDataParallel(model, gradient_as_bucket_view=True, **options)

    def distribute(self, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
        module = self._wrap(model)
        if self._fp16:
            module.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return module, optimizer

    def close(self) -> None:
        dist.destroy_process_group()


class DdpPowerSgd(Ddp):
    """With torch's hook, and one bucket: the hook starts allreduces from Gloo's threads, so those
    of several buckets would come in different orders on different ranks.
    """

    warm_steps = 1

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=2)

    def distribute(self, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
        with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1 << 30):  # for torch 2.1
            module = self._wrap(model, bucket_cap_mb=1 << 10)
        module.register_comm_hook(self._state, powerSGD_hook.powerSGD_hook)
        return module, optimizer


SIDES: dict[str, Callable[[], Side]] = {
    "Perseus": Perseus,
    "Horovod": lambda: HorovodApi("horovod.torch"),
    "DDP": Ddp,
    "MPICH": lambda: RawMpi("MPICH"),
    "Open MPI": lambda: RawMpi("Open MPI"),
    "Intel MPI": lambda: RawMpi("Intel MPI"),
    "DeepSpeed": DeepSpeed,
    "barrier": Barrier,
}
