"""Where Perseus cannot reduce a DDP model's gradients faster than torch's NCCL, that does it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from perseus.job import summary
from perseus.job.communicators import Communicator
from perseus.job.startup import Job
from perseus.settings import GpuTransport, ReplicaCheck, Settings, Wire
from perseus.torch import cuda
from perseus.torch.compat import distributed
from perseus.torch.reducer import algorithm
from perseus.torch.reducer.algorithm import Batch, BucketAlgorithm, Member
from perseus.torch.reducer.step_state import Context

# Only Perseus's own lanes can honour these.
_ABOUT_LANES = {"lanes", "no_lane_tuning", "bucket_count", "fusion_bytes", "mode"}
# These are moot without them.
_IDLE = "gradient_scale", "nccl_library", "replays", "timeline"


def reason(ddp: Any, job: Job, comm: Communicator) -> str | None:
    """Why to hand this model's buckets over, if that is due. All ranks answer alike."""
    settings, parameter = job.settings, distributed.DdpModel(ddp).parameters()[0]
    backend = distributed.backend_for(ddp.process_group, ddp.device_type)
    if cuda.device_of(parameter) is None or not distributed.is_nccl(backend) or comm.size == 1:
        return None
    one_host = len({job.placement.host_of_rank[rank] for rank in comm.ranks}) == 1
    if "wire" not in settings.given:
        compresses = job.gpu.crosses_tcp(comm.ranks)
    else:
        compresses = settings.wire is Wire.FP16 or (settings.wire is Wire.MIXED and not one_host)
        # It also asks for 16-bit gradients to be summed in 32.
        compresses |= any(each.element_size() < 4 for each in ddp.module.parameters())
    is_asked_for = (
        settings.gpu_transport is not GpuTransport.AUTO
        or settings.residual_variables
        or settings.two_networks
        or not _ABOUT_LANES.isdisjoint(settings.given)
    )
    if compresses or is_asked_for:
        return None
    if one_host:
        return "its GPUs are in one host"
    return "its gradients are not compressed" if "wire" in settings.given else "its hosts have RDMA"


def announce(job: Job, comm: Communicator, what: str, why: str) -> None:
    if comm.index == 0:
        idle = summary.of_idle_variables(job.settings, "on it", dict.fromkeys(_IDLE, True))
        summary.say(job.settings, f"perseus: {what}, which is fastest: {why}{idle}")


def checks_replicas(settings: Settings) -> bool:
    is_given = not {"replica_check", "replica_check_steps"}.isdisjoint(settings.given)
    return is_given and settings.replica_check is not ReplicaCheck.OFF


def needs_hook(settings: Settings) -> bool:
    """Whether anything is asked for besides the reduction."""
    others = settings.nan_check, settings.perf_check_steps, settings.fused_optimizer
    return any(others) or checks_replicas(settings)


class GroupAllreduce(BucketAlgorithm):
    """It works in place, on the members' places in DDP's buckets."""

    @classmethod
    def accepts(cls, context: Context, member: Member, members: Sequence[Member]) -> bool:
        return context.torch_group is not None

    def start(self, batch: Batch) -> None:
        assert self.context.torch_group
        self._were_finite = _are_finite(batch.sources) if self.options.check_finite else None
        self._works = []
        for run in algorithm.runs_of(batch.members, batch.targets):
            first, count = batch.targets[run.start], sum(x.numel() for x in batch.targets[run])
            flat = first.as_strided((count,), (1,)).div_(self.context.comm.size)
            flat = torch.view_as_real(flat) if flat.is_complex() else flat
            work = dist.all_reduce(flat, group=self.context.torch_group(), async_op=True)
            self._works.append(work)

    def finalize(self, batch: Batch) -> None:
        while self._works:
            self._works.pop().wait()
        if self._were_finite is not None:
            own, summed = torch.stack([self._were_finite, _are_finite(batch.targets)]).tolist()
            batch.bad_sources = [index for index, is_good in enumerate(own) if not is_good]
            batch.bad_targets = [index for index, is_good in enumerate(summed) if not is_good]


def _are_finite(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([each.isfinite().all() for each in tensors])


algorithm.register(GroupAllreduce)
