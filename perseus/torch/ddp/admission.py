"""Decides whether Perseus serves a DDP model."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from perseus import settings, strategy
from perseus.torch.compat.distributed import DdpModel
from perseus.torch.ddp import groups, hand_over
from perseus.torch.ddp.hook import Hook, say_why_not
from perseus.transport.placement import list_ranks

_models: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by group, how many


class RollCall:
    """Finds ranks that lack Perseus, with no wait: DDP's constructor is a barrier."""

    def __init__(self, group: Any, store: dist.Store) -> None:
        self._group = group
        _models[group] = _models.get(group, 0) + 1
        self._store = dist.PrefixStore(f"perseus/model {_models[group]} of {group.size()}", store)
        # torchrun keeps its store when it restarts the ranks, so this one may be there already.
        if self._store.add(str(group.rank()), 1) == 1:
            self._store.add("all", 1)

    @classmethod
    def before_construction(cls, arguments: Mapping[str, Any]) -> RollCall | None:
        group = arguments.get("process_group")
        mesh: Any = arguments.get("device_mesh")
        if group is None and mesh is None:
            group = dist.group.WORLD
        elif group is None and hasattr(mesh, "get_group") and mesh.ndim == 1:
            group = mesh.get_group(0)
        store = groups.store_of(group)
        return cls(group, store) if store and arguments.get("init_sync", True) else None

    def absent(self) -> list[int]:
        if self._store.add("all", 0) == self._group.size():
            return []
        ranks = enumerate(groups.global_ranks(self._group))
        return [shown for rank, shown in ranks if not self._store.add(str(rank), 0)]


def admit(ddp: Any, roll_call: RollCall | None) -> Hook | None:
    """Without a roll call the other ranks may be elsewhere, so the job starts with a gradient."""
    if roll_call and hasattr(ddp, "reducer") and (absent := roll_call.absent()):
        reason = f"Perseus is not imported, or is turned off, on {list_ranks(absent)}"
        present = [each for each in groups.global_ranks(ddp.process_group) if each not in absent]
        say_why_not(reason, dist.get_rank() == present[0])
        return None
    if obstacle := _obstacle(ddp):
        say_why_not(obstacle, ddp.process_group.rank() == 0)
        return None
    if ddp.process_group.size() == 1:
        chosen = settings.read(strategy.environment())
        if not (chosen.has_work_alone or chosen.fused_optimizer):
            say_why_not("its process group has one rank", dist.get_rank() == 0)
            return None
    if roll_call:
        job, comm = groups.comm_of(ddp.process_group, ddp.device)
        if (why := hand_over.reason(ddp, job, comm)) and not hand_over.needs_hook(job.settings):
            hand_over.announce(job, comm, "DDP reduces this model's gradients by itself", why)
            return None
    return Hook(ddp, starts_job=roll_call is not None)


def _obstacle(ddp: Any) -> str | None:
    parameters = [each for each in ddp.module.parameters() if each.requires_grad]
    if not hasattr(ddp, "reducer"):
        return "all its parameters are in delay_all_reduce_named_params"
    if DdpModel(ddp).has_python_reducer:
        return "torch.compile traces its reduction (optimize_ddp='python_reducer')"
    if ddp.mixed_precision is not None:
        return "mixed_precision brings its own communication hook"
    if getattr(ddp, "skip_all_reduce_unused_params", False):
        return "skip_all_reduce_unused_params leaves buckets out"
    if ddp.device_type not in ("cpu", "cuda"):
        return f"its parameters are on {ddp.device_type}"
    if ddp.is_multi_device_module:
        return "its parameters are on several GPUs"
    if any(type(each.detach()) is not torch.Tensor for each in parameters):
        return "some of its parameters are of a subclass of Tensor"
    if not groups.store_of(ddp.process_group):
        return "its process group has no store in which the ranks could meet"
    return None
