"""The job and the communicator that stand for one of torch's process groups."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist

from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job
from perseus.runtime.summary import FrontEnd
from perseus.torch.compat import distributed
from perseus.torch.ddp.backend import BACKEND
from perseus.torch.ddp.group_job import GroupJob, seconds_of

# Besides NCCL's. MPI's has no store, and those that only pretend have no ranks behind theirs.
_BACKENDS_WITH_STORE = {"gloo", "ucc", BACKEND}

_jobs: weakref.WeakKeyDictionary[Any, GroupJob] = weakref.WeakKeyDictionary()


def store_of(group: Any) -> dist.Store | None:
    backends = distributed.backends_of(group)
    has_store = backends & _BACKENDS_WITH_STORE or any(map(distributed.is_nccl, backends))
    return distributed.store_of(group) if has_store else None


def global_ranks(group: Any) -> list[int]:
    return dist.get_process_group_ranks(group)


def comm_of(group: Any, device: torch.device) -> tuple[Job, Communicator]:
    """All ranks of the group call this. Torch's own groups get a job beside them."""
    if not is_torchs_own(group):
        return group.comm_for_gradients()  # type: ignore[no-any-return]
    if group not in _jobs:
        store = store_of(group)
        if store is None:
            raise ValueError("the model's process group has been destroyed")
        is_world, seconds = (
            group is dist.group.WORLD,
            seconds_of(distributed.timeout_of(group, device)),
        )
        _jobs[group] = GroupJob(
            store,
            group.rank(),
            global_ranks(group),
            is_world,
            seconds,
            "DDP's reduction",
            FrontEnd.DDP,
        )
        _jobs[group].close_with(group)
    job = _jobs[group].job
    return job, job.comms.world


def is_torchs_own(group: Any) -> bool:
    return not hasattr(group, "comm_for_gradients")


def follow_timeout(group: Any, device: torch.device, comm: Communicator) -> None:
    """A program may change it."""
    if group in _jobs:
        comm.channel.limit_waits(seconds_of(distributed.timeout_of(group, device)))
