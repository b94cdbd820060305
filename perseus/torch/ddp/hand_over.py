"""Where Perseus cannot reduce a DDP model's gradients faster than torch's NCCL, that does it."""

from __future__ import annotations

from typing import Any

from perseus import log
from perseus.runtime import summary
from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job
from perseus.settings import GpuTransport, ReplicaCheck, Settings, Wire
from perseus.torch import cuda
from perseus.torch.compat import distributed

# Only Perseus's own lanes can honour these.
_ABOUT_LANES = {"lanes", "no_lane_tuning", "bucket_count", "fusion_bytes", "mode"}
# These are moot without them.
_IDLE = "gradient_scale", "nccl_library", "replays", "timeline", "timeline_of_all"


def reason(ddp: Any, job: Job, comm: Communicator) -> str | None:
    """Why to hand this model's buckets over, if that is due. All ranks answer alike."""
    settings, parameter = job.settings, distributed.DdpModel(ddp).parameters()[0]
    backend = distributed.backend_for(ddp.process_group, ddp.device_type)
    if cuda.device_of(parameter) is None or not distributed.is_nccl(backend) or comm.size == 1:
        return None
    one_host = job.placement.count_hosts(comm.ranks) == 1
    is_given = not settings.given.keys().isdisjoint(("wire", "wire_bits"))
    if settings.uses_blocks:
        compresses = job.gpu.has_blocks(comm.ranks)
    elif is_given:
        compresses = settings.wire is Wire.FP16 or (settings.wire is Wire.MIXED and not one_host)
    else:
        compresses = job.gpu.crosses_tcp(comm.ranks)
    if "wire" in settings.given or settings.wire_bits == 32:  # 16-bit gradients are summed in 32
        compresses |= any(each.element_size() < 4 for each in ddp.module.parameters())
    is_asked_for = (
        settings.gpu_transport is not GpuTransport.AUTO
        or settings.residual_variables
        or (settings.local_steps and not one_host)
        or settings.two_networks
        or not _ABOUT_LANES.isdisjoint(settings.given)
    )
    if compresses or is_asked_for:
        return None
    if one_host:
        return "its GPUs are in one host"
    return "its gradients are not compressed" if is_given else "its hosts have RDMA"


def announce(job: Job, comm: Communicator, what: str, why: str) -> None:
    if comm.index == 0:
        idle = summary.of_idle_variables(job.settings, "on it", dict.fromkeys(_IDLE, True))
        log.info(f"perseus: {what}, which is fastest: {why}{idle}")


def checks_replicas(settings: Settings) -> bool:
    is_given = not {"replica_check", "replica_check_steps"}.isdisjoint(settings.given)
    return is_given and settings.replica_check is not ReplicaCheck.OFF


def needs_hook(settings: Settings) -> bool:
    """Whether anything is asked for besides the reduction."""
    others = settings.nan_check, settings.perf_check_steps, settings.fused_optimizer
    return any(others) or checks_replicas(settings)
