"""The same small training under each front end."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as Ddp

import perseus.torch.horovod as hvd
from support.groups import run_in_group
from support.training import loss_of, network, sgd

WIDTH, DEPTH = 96, 2
GRADIENT_BYTES = DEPTH * (WIDTH + 1) * WIDTH * 4
_RECENT = pytest.mark.recent_torch
FRONT_ENDS = [
    "Horovod",
    "DDP",
    pytest.param("DDP on the backend", marks=_RECENT),
    pytest.param("FSDP", marks=_RECENT),
]


def _set_up(front_end):
    model = network(WIDTH, DEPTH)
    if front_end == "Horovod":
        return model, hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    if front_end != "FSDP":
        return Ddp(model), sgd(model)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    return model, sgd(model)


def run_with(job, front_end, work, **variables):
    """Returns what `work(step)` returns on each rank. The buckets are planned by then."""

    def run():
        model, optimizer = _set_up(front_end)

        def step():
            optimizer.zero_grad()
            loss_of(model, 0, WIDTH)(hvd.rank()).backward()
            optimizer.step()

        step(), step()
        return work(step)

    if front_end == "Horovod":
        return job.run(run)
    return run_in_group(job, "gloo" if front_end == "DDP" else "perseus", run, **variables)
