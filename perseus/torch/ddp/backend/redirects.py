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

Tensor = torch.Tensor
_Function = Callable[..., None]


@functools.cache
def install() -> object:
    """With the first group, so that other programs are left as they are."""
    distributed.wrap_for_gloo_only(_set_timeout, _monitored_barrier)
    return distributed.replace_functional(
        lambda group: not is_torchs_own(group),
        all_gather_into_tensor_out=_all_gather,
        batch_p2p_ops=_batch,
    )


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


def _all_gather(tensor: Tensor, size: int, group: Any, *, out: Tensor) -> Tensor:
    return distributed.awaited_with(out, group.all_gather_single(out, tensor))


def _batch(
    ops: list[str], peers: list[int], tags: list[int], tensors: list[Tensor], group: Any
) -> list[Tensor]:
    """The result of a send is an empty tensor."""
    if not (len(ops) == len(peers) == len(tags) == len(tensors) and {*ops} <= {"isend", "irecv"}):
        raise ValueError("a batch needs 'isend' or 'irecv', a peer and a tag for each tensor")
    return [
        distributed.awaited_with(tensor.new_empty(0), group.send([tensor], peer, tag))
        if op == "isend"
        else distributed.awaited_with(tensor, group.recv([tensor], peer, tag))
        for op, peer, tag, tensor in zip(ops, peers, tags, tensors)
    ]
