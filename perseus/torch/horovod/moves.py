"""Collectives that move values between ranks unchanged."""

from __future__ import annotations

from typing import Any

import torch

from perseus._core import Kind
from perseus.torch.horovod import arguments, differentiable
from perseus.torch.horovod.differentiable import Call
from perseus.torch.horovod.process_sets import ProcessSet, comm_of, global_process_set
from perseus.torch.ops import collectives, rows
from perseus.torch.ops.handles import Handle


def allgather(
    tensor: torch.Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    stack: bool | None = None,
) -> torch.Tensor:
    """Concatenates the ranks' tensors along the first dimension, which may differ. Differentiable.

    With `stack`, the tensors have one shape, and the result has a new first dimension for the rank.
    PERSEUS_CHANGE_HVD_ALLGATHER=0 makes that the default.
    """
    comm = comm_of(process_set, Kind.ALLGATHER, name)
    if differentiable.is_needed(tensor):
        return differentiable.allgather([tensor], Call(comm, name), arguments.stacks(stack))[0]
    return rows.allgather(tensor, name, comm, arguments.stacks(stack), wait=True)[0].result()  # type: ignore[no-any-return]


def allgather_async(
    tensor: torch.Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    stack: bool | None = None,
) -> Handle:
    """Starts an `allgather`, and returns a handle for `poll` and `synchronize`."""
    comm = comm_of(process_set, Kind.ALLGATHER, name)
    return rows.allgather(tensor, name, comm, arguments.stacks(stack))[0]


def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Returns a copy of the root's tensor, which has this shape and type. Differentiable.

    `root_rank` is a rank of the job, even in a process set.
    """
    comm = comm_of(process_set, Kind.BROADCAST, name)
    if differentiable.is_needed(tensor):
        return differentiable.broadcast([tensor], Call(comm, name), root_rank)[0]
    return collectives.broadcast(tensor, root_rank, name, wait=True, comm=comm).result()  # type: ignore[no-any-return]


def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """`broadcast` in place."""
    comm = comm_of(process_set, Kind.BROADCAST, name)
    handle = collectives.broadcast(tensor, root_rank, name, in_place=True, wait=True, comm=comm)
    return handle.result()  # type: ignore[no-any-return]


def broadcast_async(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts a `broadcast`, and returns a handle for `poll` and `synchronize`."""
    comm = comm_of(process_set, Kind.BROADCAST, name)
    return collectives.broadcast(tensor, root_rank, name, comm=comm)


def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """`broadcast_async` in place."""
    comm = comm_of(process_set, Kind.BROADCAST, name)
    return collectives.broadcast(tensor, root_rank, name, in_place=True, comm=comm)


def alltoall(
    tensor: torch.Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends each rank its rows, and returns those that came, by rank. Differentiable.

    `splits` says how many rows each rank gets; without it, all get as many. With it, the result is
    a pair: the rows, and a tensor of how many came from each rank.
    """
    call = Call(comm_of(process_set, Kind.ALLTOALL, name), name)
    output, received_splits = differentiable.alltoall([tensor], call, splits)
    return output if splits is None else (output, received_splits)


def alltoall_async(
    tensor: torch.Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts an `alltoall`. `synchronize` returns the pair, even without `splits`."""
    return rows.alltoall(tensor, splits, name, comm_of(process_set, Kind.ALLTOALL, name))
