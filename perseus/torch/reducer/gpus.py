"""Sets NCCL up for a reducer before its gradients come, while torch's cache is still small."""

from __future__ import annotations

import torch

from perseus.torch import cuda
from perseus.torch.ops import collectives
from perseus.torch.ops.options import ReduceOptions
from perseus.torch.reducer.step_state import Context

_LIKE_A_BUCKET = ReduceOptions(is_gradient=True)


def set_up(context: Context, opens_all_lanes: bool = False) -> None:
    """All ranks call this, once each has claimed a GPU. A lane is opened by its first bucket."""
    gpu, comm = context.job.engine.first_gpu(), context.comm
    assert gpu is not None
    probe, opened = torch.zeros(1, device=cuda.as_device(gpu)), 0
    while not opened or (opens_all_lanes and opened < context.gpu_lanes):
        collectives.allreduce(probe, f"{context.label}.GPUs", _LIKE_A_BUCKET, True, True, comm)
        context.gpu_lanes, opened = comm.channel.gpu_lanes(), opened + 1
