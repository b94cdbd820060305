"""Collectives on lists of tensors. Ranks agree on a list as on one operation.

Its tensors may differ in shape and type. `synchronize` returns a tuple for an asynchronous call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from perseus._core import Kind
from perseus.runtime.communicators import Communicator
from perseus.torch.horovod import arguments, differentiable
from perseus.torch.horovod.compression import Compression
from perseus.torch.horovod.differentiable import Call
from perseus.torch.horovod.process_sets import ProcessSet, comm_of, global_process_set
from perseus.torch.horovod.reduce_ops import Average
from perseus.torch.ops import collectives, handles, rows
from perseus.torch.ops.handles import Handle
from perseus.torch.ops.options import ReduceOptions


def _members(
    kind: Kind, tensors: Iterable[torch.Tensor], name: str | None, comm: Communicator
) -> list[torch.Tensor]:
    with handles.refusing(kind, name, comm):
        return list(tensors)


def _start(
    kind: Kind,
    tensors: Iterable[torch.Tensor],
    name: str | None,
    comm: Communicator,
    start: Callable[[torch.Tensor, Communicator], Handle],
    wait: bool = False,
) -> Handle:
    return handles.group(
        kind, name, lambda group: [start(each, group) for each in tensors], comm, wait
    )


def _start_allreduce(
    tensors: Iterable[torch.Tensor],
    name: str | None,
    options: ReduceOptions,
    comm: Communicator,
    in_place: bool,
    wait: bool = False,
) -> Handle:
    def start(tensor: torch.Tensor, group: Communicator) -> Handle:
        return collectives.allreduce(tensor, None, options, in_place, comm=group)

    return _start(Kind.ALLREDUCE, tensors, name, comm, start, wait)


def grouped_allreduce(
    tensors: Iterable[torch.Tensor],
    average: Any = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[torch.Tensor]:
    """`allreduce` of each tensor. Differentiable."""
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
    members, call = _members(Kind.ALLREDUCE, tensors, name, comm), Call(comm, name, is_group=True)
    return arguments.compressed(
        differentiable.allreduce, Kind.ALLREDUCE, members, call, options, compression
    )


def grouped_allreduce_(
    tensors: Iterable[torch.Tensor],
    average: Any = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> tuple[torch.Tensor, ...]:
    """`grouped_allreduce` in place."""
    options, comm = arguments.reduction(
        Kind.ALLREDUCE, name, average, op, prescale_factor, postscale_factor, process_set
    )
    return _start_allreduce(tensors, name, options, comm, in_place=True, wait=True).result()  # type: ignore[no-any-return]


def grouped_allreduce_async(
    tensors: Iterable[torch.Tensor],
    average: Any = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts a `grouped_allreduce`."""
    options, comm = arguments.reduction(
        Kind.ALLREDUCE, name, average, op, prescale_factor, postscale_factor, process_set
    )
    return _start_allreduce(tensors, name, options, comm, in_place=False)


def grouped_allreduce_async_(
    tensors: Iterable[torch.Tensor],
    average: Any = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """`grouped_allreduce_async` in place."""
    options, comm = arguments.reduction(
        Kind.ALLREDUCE, name, average, op, prescale_factor, postscale_factor, process_set
    )
    return _start_allreduce(tensors, name, options, comm, in_place=True)


def grouped_allgather(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    stack: bool | None = None,
) -> tuple[torch.Tensor, ...]:
    """`allgather` of each tensor. Differentiable."""
    comm = comm_of(process_set, Kind.ALLGATHER, name)
    members, call = _members(Kind.ALLGATHER, tensors, name, comm), Call(comm, name, is_group=True)
    return tuple(differentiable.allgather(members, call, arguments.stacks(stack)))


def grouped_allgather_async(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    stack: bool | None = None,
) -> Handle:
    """Starts a `grouped_allgather`."""

    def start(tensor: torch.Tensor, group: Communicator) -> Handle:
        return rows.allgather(tensor, None, group, arguments.stacks(stack))[0]

    return _start(Kind.ALLGATHER, tensors, name, comm_of(process_set, Kind.ALLGATHER, name), start)


def grouped_reducescatter(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[torch.Tensor]:
    """`reducescatter` of each tensor. Differentiable."""
    kind = Kind.REDUCESCATTER
    options, comm = arguments.reduction(
        kind, name, None, op, prescale_factor, postscale_factor, process_set
    )
    members, call = _members(kind, tensors, name, comm), Call(comm, name, is_group=True)
    return arguments.compressed(
        differentiable.reducescatter, kind, members, call, options, compression
    )


def grouped_reducescatter_async(
    tensors: Iterable[torch.Tensor],
    name: str | None = None,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle:
    """Starts a `grouped_reducescatter`."""
    options, comm = arguments.reduction(
        Kind.REDUCESCATTER, name, None, op, prescale_factor, postscale_factor, process_set
    )

    def start(tensor: torch.Tensor, group: Communicator) -> Handle:
        return rows.reducescatter(tensor, None, options, group)

    return _start(Kind.REDUCESCATTER, tensors, name, comm, start)
