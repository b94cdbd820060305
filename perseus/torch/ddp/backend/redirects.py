"""Functions of torch.distributed that would not reach a group of Perseus's by themselves."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from perseus.torch.compat import distributed
from perseus.torch.ddp.groups import is_torchs_own

_Function = Callable[..., None]


@functools.cache
def install() -> object:
    """With the first group, so that other programs are left as they are."""
    distributed.wrap_for_gloo_only(_set_timeout, _monitored_barrier)
    return distributed.wrap_all_gather_out(_all_gather)


def _set_timeout(original: _Function, timeout: timedelta, group: Any = None) -> None:
    meant: Any = dist.group.WORLD if group is None else group
    original(timeout, group) if is_torchs_own(meant) else meant.set_timeout(timeout)


def _monitored_barrier(
    original: _Function, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
) -> None:
    meant: Any = dist.group.WORLD if group is None else group
    if is_torchs_own(meant):
        return original(group, timeout, wait_all_ranks)
    if isinstance(timeout, float):
        timeout = timedelta(seconds=timeout)
    if not (timeout is None or isinstance(timeout, timedelta)):
        raise TypeError(f"a timeout must be a timedelta, not {type(timeout).__name__}")
    meant.monitored_barrier(timeout, wait_all_ranks)


def _all_gather(group: Any, output: torch.Tensor, tensor: torch.Tensor) -> Any:
    return None if is_torchs_own(group) else group.all_gather_single(output, tensor)
