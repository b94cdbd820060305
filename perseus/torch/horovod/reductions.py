"""Collectives that combine the values of one tensor from each rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from perseus._core import Kind
from perseus.runtime import current
from perseus.torch.horovod import arguments, differentiable, plain
from perseus.torch.horovod.compression import Compression
from perseus.torch.horovod.differentiable import Call
from perseus.torch.horovod.process_sets import ProcessSet, comm_of, global_process_set
from perseus.torch.horovod.reduce_ops import Average, Sum
from perseus.torch.ops import collectives, handles, rows
from perseus.torch.ops.handles import Handle

_ONE = 1.0  # a default that is told by identity, since an argument may be anything


def allreduce(
    tensor: torch.Tensor,
    average: Any = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Returns the Average, or other `op`, of the ranks' tensors. Differentiable.

    Each tensor is multiplied by `prescale_factor` first, and the result by `postscale_factor`.
    """
    is_direct = compression is Compression.none and not differentiable.is_needed(tensor)
    is_usual = average is None and prescale_factor is postscale_factor is _ONE
    if is_direct and is_usual and process_set is global_process_set and (job := current.running()):
        result = plain.allreduce(job.comms.world.channel, tensor, name, op, False)
        if result is not None:
            return result
    options, comm = arguments.reduction(
        Kind.ALLREDUCE,
        name,
        average,
        op,
        prescale_factor,
        postscale_factor,
        process_set,
        compression,
    )
    if is_direct:
        return collectives.allreduce(tensor, name, options, False, True, comm).result()  # type: ignore[no-any-return]
    call = Call(comm, name)
    return arguments.compressed(
        differentiable.allreduce, Kind.ALLREDUCE, [tensor], call, options, compression
    )[0]


def allreduce_(
    tensor: torch.Tensor,
    average: Any = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = _ONE,
    postscale_factor: float = _ONE,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """`allreduce` in place."""
    is_usual = average is None and prescale_factor is postscale_factor is _ONE
    if is_usual and process_set is global_process_set and (job := current.running()):
        result = plain.allreduce(job.comms.world.channel, tensor, name, op, True)
        if result is not None:
            return result
    options, comm = arguments.reduction(
        Kind.ALLREDUCE, name, average, op, prescale_factor, postscale_factor, process_set
    )
    return collectives.allreduce(tensor, name, options, True, True, comm).result()  # type: ignore[no-any-return]


def allreduce_async(
    tensor: torch.Tensor,
    average: Any = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts an `allreduce`, and returns a handle for `poll` and `synchronize`."""
    options, comm = arguments.reduction(
        Kind.ALLREDUCE, name, average, op, prescale_factor, postscale_factor, process_set
    )
    return collectives.allreduce(tensor, name, options, False, False, comm)


def allreduce_async_(
    tensor: torch.Tensor,
    average: Any = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """`allreduce_async` in place."""
    options, comm = arguments.reduction(
        Kind.ALLREDUCE, name, average, op, prescale_factor, postscale_factor, process_set
    )
    return collectives.allreduce(tensor, name, options, True, False, comm)


def sparse_allreduce_async(
    tensor: torch.Tensor,
    name: str | None,
    op: int,
    process_set: ProcessSet = global_process_set,
) -> Callable[[], torch.Tensor]:
    """Starts the Average or Sum of sparse COO tensors. Call what it returns for the result.

    That has the entries of all ranks, and is not coalesced.
    """
    comm = comm_of(process_set, Kind.ALLGATHER, name)
    with handles.refusing(Kind.ALLGATHER, name, comm):
        if op not in (Average, Sum, None):
            raise ValueError(f"op is {op!r}; sparse tensors can only be summed or averaged")
    return rows.sparse_sum(tensor, name, op == Average, comm)


def reducescatter(
    tensor: torch.Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> torch.Tensor:
    """Returns this rank's rows of what `allreduce` would. Differentiable.

    Where the rows do not divide evenly, the first ranks get one more.
    """
    options, comm = arguments.reduction(
        Kind.REDUCESCATTER, name, None, op, prescale_factor, postscale_factor, process_set
    )
    call = Call(comm, name)
    return arguments.compressed(
        differentiable.reducescatter, Kind.REDUCESCATTER, [tensor], call, options, compression
    )[0]


def reducescatter_async(
    tensor: torch.Tensor,
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts a `reducescatter`, and returns a handle for `poll` and `synchronize`."""
    options, comm = arguments.reduction(
        Kind.REDUCESCATTER, name, None, op, prescale_factor, postscale_factor, process_set
    )
    return rows.reducescatter(tensor, name, options, comm)
