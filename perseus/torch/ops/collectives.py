"""Collectives whose result has the shape of the input. Each returns a Handle; with `wait`, one that
has already finished. With no `comm`, the whole job takes part.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from perseus._core import Adasum, Kind
from perseus.runtime import current
from perseus.runtime.communicators import Communicator
from perseus.torch.ops import tensors
from perseus.torch.ops.handles import BAD_ARGUMENT, Handle, core_name, refuse
from perseus.torch.ops.options import ReduceOptions


def _copy_back(staged: torch.Tensor, tensor: torch.Tensor, in_place: bool) -> Callable[[], Any]:
    def finish() -> torch.Tensor:
        target = tensor if in_place else torch.empty_like(tensor)
        # Through .data, to leave the version counter alone as the core's own writes do.
        target.data.copy_(staged)
        tensors.make_usable_anywhere(target)
        return target

    return finish


def _require_writable(tensor: torch.Tensor) -> None:
    if tensor.numel() and any(
        n > 1 and step == 0 for n, step in zip(tensor.shape, tensor.stride())
    ):
        raise ValueError("an expanded tensor cannot be changed in place: its elements share memory")


def allreduce(
    tensor: torch.Tensor,
    name: str | None,
    options: ReduceOptions,
    in_place: bool = False,
    wait: bool = False,
    comm: Communicator | None = None,
) -> Handle:
    comm = comm or current.job().comms.world
    try:
        checked_name = core_name(name)
        tensors.require_dense(tensor)
        place = tensors.place_of(tensor)
        moves = False
        if place and options.on_gpu:
            options = options.on_gpu
            moves = options.adasum != Adasum.NO  # the core has Adasum on host memory only
        reduction = options.for_type(tensor.dtype)
        # An alias holds on to the memory even if the caller gives the tensor other data.
        source = tensor.detach()
        if reduction.dtype is source.dtype and tensors.is_plain(source) and not moves:
            target = source if in_place else torch.empty_like(source)
            result, finish = tensor if in_place else target, None
        else:
            if in_place:
                _require_writable(source)
            source = target = tensors.plain_copy(source.cpu() if moves else source, reduction.dtype)
            result, finish = None, _copy_back(target, tensor, in_place)
        address = tensors.address_of(source)
    except BAD_ARGUMENT as error:
        refuse(Kind.ALLREDUCE, name, error, comm)
        raise
    core = comm.channel.allreduce(
        reduction.core,
        checked_name,
        source.shape,
        address,
        target.data_ptr(),
        source.numel() * reduction.parts,
        None if moves else place,
        (source, target),
        wait,
    )
    return Handle(core, result, finish)


def require_rank(root: Any, comm: Communicator | None = None) -> int:
    comm = comm or current.world()
    if operator.index(root) not in comm.ranks:
        is_whole = comm.size == current.world().size
        choices = f"a rank from 0 to {comm.size - 1}" if is_whole else f"one of {list(comm.ranks)}"
        raise ValueError(f"root_rank is {root}; it must be {choices}")
    return operator.index(root)


def broadcast(
    tensor: torch.Tensor,
    root: int,
    name: str | None,
    in_place: bool = False,
    wait: bool = False,
    comm: Communicator | None = None,
) -> Handle:
    """`root` is a rank of the job."""
    comm = comm or current.world()
    try:
        checked_name = core_name(name)
        root = require_rank(root, comm)
        tensors.require_dense(tensor)
        data = tensor.detach()
        plain = tensors.is_plain(data)
        if in_place and not plain:
            _require_writable(data)
        if not (in_place and plain):
            is_root = comm.ranks[comm.index] == root
            data = tensors.plain_copy(data) if is_root else data.new_empty(data.shape)
        address = tensors.address_of(data)
    except BAD_ARGUMENT as error:
        refuse(Kind.BROADCAST, name, error, comm)
        raise
    type_name, place = tensors.type_name(data.dtype), tensors.place_of(data)
    core = comm.channel.broadcast(
        checked_name, type_name, data.shape, address, data.nbytes, root, place, data, wait
    )
    if plain:
        return Handle(core, tensor if in_place else data)
    return Handle(core, None, _copy_back(data, tensor, in_place))
