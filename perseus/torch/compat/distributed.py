"""The inner parts of DistributedDataParallel and of torch's process groups."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import types
import urllib.parse
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_dist: Any = dist

Work: Any = _dist._Work if hasattr(dist, "_Work") else _dist.Work


def _backends_by_device(group: Any) -> dict[str, str]:
    config = _dist.distributed_c10d._world.pg_backend_config.get(group, "")
    return dict(pair.partition(":")[::2] for pair in config.split(","))


def backends_of(group: Any) -> set[str]:
    return set(_backends_by_device(group).values())


def backend_for(group: Any, device_type: str) -> str:
    return _backends_by_device(group).get(device_type, "")


def is_nccl(backend: str) -> bool:
    return backend.startswith("nccl")  # newer releases have several


def all_groups() -> list[Any]:
    return list(_dist.distributed_c10d._world.pg_map)


def may_have_connected(group: Any) -> bool:
    """Whether the group's NCCL has, which it does at the first collective, or for a `device_id`."""
    if getattr(group, "bound_device_id", None) is not None:
        return True
    with contextlib.suppress(AttributeError, RuntimeError):
        return bool(group._get_backend(torch.device("cuda"))._get_sequence_number_for_group())
    return True


def wrap_making_of_groups(wrapper: Callable[..., Any]) -> None:
    """The wrapper gets the function that makes every group, then its arguments."""
    c10d = _dist.distributed_c10d
    c10d._new_process_group_helper = _wrapped(c10d._new_process_group_helper, wrapper)


def wrap_for_gloo_only(set_timeout: Callable[..., None], barrier: Callable[..., None]) -> None:
    """Each wrapper gets a function that passes over other backends, then its arguments."""
    c10d = _dist.distributed_c10d
    _wrap_in_place(inspect.unwrap(c10d._set_pg_timeout), set_timeout)
    _wrap_in_place(inspect.unwrap(c10d.monitored_barrier), barrier)


def _wrap_in_place(function: Any, wrapper: Callable[..., Any]) -> None:
    """The function stays the same object, since other modules have imported it by name."""

    def forward(*args: Any, _wrapper: Callable[..., Any], **kwargs: Any) -> Any:
        return _wrapper(*args, **kwargs)

    original = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__
    )
    original.__kwdefaults__, function.__signature__ = (
        function.__kwdefaults__,
        inspect.signature(function),
    )
    function.__code__, function.__defaults__ = forward.__code__, None
    function.__kwdefaults__ = {"_wrapper": functools.partial(wrapper, original)}


def replace_functional(serves: Callable[[Any], bool], **kernels: Callable[..., Any]) -> object:
    """For functional collectives that call methods which a Python group cannot override. If it
    `serves` the group, a kernel gets that in place of its name, which is the last argument.
    This holds for as long as the result is kept.
    """
    internals: Any = torch._C._distributed_c10d
    ops, library = torch.ops._c10d_functional, torch.library.Library("_c10d_functional", "IMPL")

    def choose(name: str, *args: Any, **kwargs: Any) -> Any:
        given = args[-1]
        group = internals._resolve_process_group(given) if isinstance(given, str) else given
        if serves(group):
            return kernels[name](*args[:-1], group, **kwargs)
        key = torch._C.DispatchKey.CompositeExplicitAutograd
        return getattr(ops, name).default._op_dk(key, *args, **kwargs)

    for name, device in itertools.product(kernels, ("CPU", "CUDA")):
        if hasattr(ops, name):
            library.impl(name, functools.partial(choose, name), device)
    return library


def awaited_with(tensor: torch.Tensor, work: Any) -> torch.Tensor:
    """Returns the tensor, for which the functional `wait_tensor` then waits for the work."""
    internals: Any = torch._C._distributed_c10d
    internals._register_work(tensor, work)
    return tensor


class GroupOptions:
    """What programs read of a backend's `options`. Some set the timeout through it."""

    def __init__(self, given: Any, set_timeout: Callable[[timedelta], None]) -> None:
        self.timeout, self._set_timeout = given.timeout, weakref.WeakMethod(set_timeout)
        self.group_name, self.global_ranks_in_group = given.group_id, given.global_ranks_in_group

    @property
    def _timeout(self) -> timedelta:
        return self.timeout  # type: ignore[no-any-return]

    @_timeout.setter
    def _timeout(self, timeout: timedelta) -> None:
        if set_timeout := self._set_timeout():
            set_timeout(timeout)


def offer_store_to_init(
    offer: Callable[[int | None, int | None], tuple[dist.Store, int, int] | None],
) -> None:
    """For "env://". `offer` gets the rank and size that were passed, and may return None."""
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    original = handlers["env"]

    def handler(url: str, **kwargs: Any) -> Iterator[tuple[dist.Store, int, int]]:
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlparse(url).query))
        rank, size = (int(query.get(name, -1)) for name in ("rank", "world_size"))
        offered = offer(None if rank < 0 else rank, None if size < 0 else size)
        yield from [offered] if offered else original(url, **kwargs)

    handlers["env"] = handler


def store_of(group: Any) -> dist.Store:
    return _dist.distributed_c10d._world.pg_map[group][1]  # type: ignore[no-any-return]


def timeout_of(group: Any, device: torch.device) -> timedelta:
    with contextlib.suppress(AttributeError, RuntimeError):
        return group._get_backend(device).options._timeout  # type: ignore[no-any-return]
    return dist.constants.default_pg_timeout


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
        "sync_buffers": "_sync_buffers",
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
