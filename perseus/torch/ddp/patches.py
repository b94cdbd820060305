"""The methods of DistributedDataParallel that Perseus wraps.

A model's hook is kept outside of it, so its pickle is the same as without Perseus.
"""

from __future__ import annotations

import functools
import inspect
import os
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from perseus.torch.compat import distributed
from perseus.torch.ddp import beside_nccl

if TYPE_CHECKING:
    from perseus.torch.ddp.hook import Hook

_Method = Callable[..., None]

_hooks: weakref.WeakKeyDictionary[Any, Hook] = weakref.WeakKeyDictionary()


def hook_of(ddp: Any) -> Hook | None:
    return _hooks.get(ddp)


def is_turned_off() -> bool:
    """A bad value does not turn it off, and so is reported when the job starts."""
    from perseus import settings

    return settings.read_or_none(os.environ, "use_ddp_launcher") is False


def _init(original: _Method, ddp: Any, *args: Any, **kwargs: Any) -> None:
    if is_turned_off():
        return original(ddp, *args, **kwargs)
    from perseus.torch.ddp import admission, unserved

    unserved.has_seen_ddp = True
    beside_nccl.apply_interface()
    given = inspect.signature(original).bind(ddp, *args, **kwargs).arguments
    roll_call = admission.RollCall.before_construction(given)
    original(ddp, *args, **kwargs)
    if ours := admission.admit(ddp, roll_call):
        _hooks[ddp] = ours


def _setstate(original: _Method, ddp: Any, state: Any) -> None:
    original(ddp, state)
    if not is_turned_off():
        from perseus.torch.ddp import admission

        if ours := admission.admit(ddp, None):
            _hooks[ddp] = ours


def _register_comm_hook(original: _Method, ddp: Any, state: object, hook: Any) -> None:
    if ddp in _hooks:
        distributed.DdpModel(ddp).check_hook(hook)
    if not (ddp in _hooks and _hooks.pop(ddp).give_way_to(functools.partial(hook, state))):
        return original(ddp, state, hook)
    distributed.DdpModel(ddp).record_hook(state, hook)


def _register_builtin_comm_hook(original: _Method, ddp: Any, comm_hook_type: Any) -> None:
    if ddp not in _hooks:
        return original(ddp, comm_hook_type)
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    is_plain = comm_hook_type == dist.BuiltinCommHookType.ALLREDUCE
    hook = default_hooks.allreduce_hook if is_plain else default_hooks.fp16_compress_hook
    ddp.register_comm_hook(ddp.process_group, hook)


def _stand_in(original: _Method, ddp: Any) -> None:
    """A rank that has run out of inputs under `join` hands the hook buckets of zeros."""
    if ddp not in _hooks:
        return original(ddp)
    with _hooks[ddp].standing_in():
        original(ddp)


def _sync_buffers(original: _Method, ddp: Any) -> None:
    """With a BatchNorm, this is where the ranks wait for a slow one."""
    if ddp not in _hooks:
        return original(ddp)
    from perseus.runtime import stats

    with stats.blocked("DDP's broadcast of buffers"):
        original(ddp)


def _note_group() -> None:
    if not is_turned_off():
        from perseus.torch.ddp import unserved

        unserved.note_group()


def _make_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _note_group()
    return original(*args, **kwargs)


def apply() -> None:
    if dist.is_initialized():
        _note_group()
    distributed.wrap_making_of_groups(_make_group)
    distributed.wrap_ddp(
        init=_init,
        setstate=_setstate,
        register_hook=_register_comm_hook,
        register_builtin_hook=_register_builtin_comm_hook,
        stand_in=_stand_in,
        sync_buffers=_sync_buffers,
    )
