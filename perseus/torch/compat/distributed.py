"""The inner parts of DistributedDataParallel and of torch's process groups."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_dist: Any = dist

Work: Any = _dist._Work if hasattr(dist, "_Work") else _dist.Work


def backends_of(group: Any) -> set[str]:
    config = _dist.distributed_c10d._world.pg_backend_config.get(group, "")
    return {pair.partition(":")[2] for pair in config.split(",")}


def store_of(group: Any) -> dist.Store:
    return _dist.distributed_c10d._world.pg_map[group][1]  # type: ignore[no-any-return]


def timeout_of(group: Any, device: torch.device) -> timedelta:
    with contextlib.suppress(AttributeError, RuntimeError):
        return group._get_backend(device).options._timeout  # type: ignore[no-any-return]
    return dist.constants.default_pg_timeout


def count_nccl_calls() -> list[int]:
    """For each of torch's groups on NCCL, a number that rises with each collective."""
    groups = list(_dist.distributed_c10d._world.pg_map)
    return [each._get_sequence_number_for_group() for each in groups if "nccl" in backends_of(each)]


@functools.cache
def adapt_to_join(python_work: type[Any]) -> None:
    """DDP's C++ half keeps one Work, to count the active ranks, and cannot read a Python one."""
    internals: Any = torch._C._distributed_c10d
    keep = internals.Reducer._set_forward_pass_work_handle

    def keep_native(reducer: Any, work: Any, ignores_it: bool) -> None:
        if isinstance(work, python_work) and not ignores_it:
            work = internals._create_work_from_future(work.get_future())
        keep(reducer, work, ignores_it)

    internals.Reducer._set_forward_pass_work_handle = keep_native


def wrap_ddp(**wrappers: Callable[..., None]) -> None:
    """Each wrapper gets DDP's own method, then the model and the arguments."""
    kind = torch.nn.parallel.DistributedDataParallel
    methods = {
        "init": "__init__",
        "setstate": "__setstate__",
        "register_hook": "register_comm_hook",
        "register_builtin_hook": "_register_builtin_comm_hook",
        "stand_in": "_match_all_reduce_for_bwd_pass",
    }
    for key, name in methods.items():
        setattr(kind, name, _wrapped(getattr(kind, name), wrappers[key]))


def _wrapped(original: Callable[..., None], wrapper: Callable[..., None]) -> Callable[..., None]:
    return functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))


class DdpModel:
    """A DistributedDataParallel's private side."""

    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp
        self.has_run = ddp._lazy_init_ran
        self.is_under_join = ddp._join_config.enable
        self.averages_over_active = self.is_under_join and not ddp._divide_by_initial_world_size
        self.is_static_start = ddp.static_graph and not ddp._has_rebuilt_buckets
        self.has_python_reducer = getattr(ddp, "_use_python_reducer", False)

    def parameters(self) -> list[torch.Tensor]:
        return self._ddp._build_params_for_reducer()[0]  # type: ignore[no-any-return]

    def set_hook(self, state: object, hook: Callable[..., Any]) -> None:
        _dist._register_comm_hook(self._ddp.reducer, state, hook)

    def check_hook(self, hook: Any) -> None:
        self._ddp._check_comm_hook(hook)

    def record_hook(self, state: object, hook: Any) -> None:
        self._ddp.logger._set_comm_hook_name(hook.__qualname__)
        getattr(self._ddp, "_comm_hooks", []).append((hook, state))

    def renew_buckets(self, bucket_bytes: int) -> None:
        """As unpickling does. The attribute keeps its value: torch.compile cuts graphs by it."""
        ddp = self._ddp
        ddp._remove_autograd_hooks()
        del ddp.reducer, ddp.logger
        parameters, are_sparse = ddp._build_params_for_reducer()
        names = ddp._build_debug_param_to_name_mapping(parameters)
        shown, ddp.bucket_bytes_cap = ddp.bucket_bytes_cap, bucket_bytes
        try:
            ddp._ddp_init_helper(parameters, are_sparse, names, ddp.static_graph)
        finally:
            ddp.bucket_bytes_cap = shown
        if ddp.static_graph:
            ddp.reducer._set_static_graph()
            ddp.logger._set_static_graph()
