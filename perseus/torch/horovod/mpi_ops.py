"""Collectives on tensors. The module has Horovod's name, and needs no MPI.

Ranks match operations by name, in any order, and unnamed ones in the order of the calls. A tensor
must be left alone until its asynchronous operation has been synchronized.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from perseus._core import Compress, Kind
from perseus.job import current
from perseus.torch import collectives
from perseus.torch.collectives import Handle
from perseus.torch.formula import Formula
from perseus.torch.horovod import differentiable, reduce_ops
from perseus.torch.horovod.basics import ProcessSet, global_process_set, require_global
from perseus.torch.horovod.compression import Compression


@functools.lru_cache(maxsize=256)
def _cached_formula(op: int | None, prescale: float, postscale: float, fp16: bool) -> Formula:
    compress = Compress.EVERYWHERE if fp16 else Compress.NOWHERE
    return Formula(*reduce_ops.in_core(op), prescale, postscale, compress)


def _formula(
    name: str | None,
    average: Any,
    op: int | None,
    prescale: float,
    postscale: float,
    process_set: Any,
    fp16: bool = False,
) -> Formula:
    try:
        require_global(process_set)
        if average is not None:
            op = reduce_ops.from_average(average, op)
        return _cached_formula(op, float(prescale), float(postscale), fp16)
    except collectives.BAD_ARGUMENT as error:
        collectives.refuse(Kind.ALLREDUCE, name, error)
        raise


def allreduce(
    tensor: torch.Tensor,
    average: Any = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Returns the Average, or other `op`, of the ranks' tensors. Differentiable.

    Each tensor is multiplied by `prescale_factor` first, and the result by `postscale_factor`.
    """
    fp16 = compression is Compression.fp16
    formula = _formula(name, average, op, prescale_factor, postscale_factor, process_set, fp16)
    if not fp16 and compression is not Compression.none:
        with collectives.refusing(Kind.ALLREDUCE, name):
            compressed, context = compression.compress(tensor)
        reduced = differentiable.Allreduce.apply(compressed, name, formula)
        return compression.decompress(reduced, context)  # type: ignore[no-any-return]
    if differentiable.is_needed(tensor):
        return differentiable.Allreduce.apply(tensor, name, formula)  # type: ignore[no-any-return]
    return collectives.allreduce(tensor, name, formula, False, True).result()


def allreduce_(
    tensor: torch.Tensor,
    average: Any = None,
    name: str | None = None,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """`allreduce` in place."""
    formula = _formula(name, average, op, prescale_factor, postscale_factor, process_set)
    return collectives.allreduce(tensor, name, formula, True, True).result()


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
    formula = _formula(name, average, op, prescale_factor, postscale_factor, process_set)
    return collectives.allreduce(tensor, name, formula)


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
    formula = _formula(name, average, op, prescale_factor, postscale_factor, process_set)
    return collectives.allreduce(tensor, name, formula, True)


def _require_global(process_set: Any, kind: Kind, name: str | None) -> None:
    if process_set is not global_process_set:
        with collectives.refusing(kind, name):
            require_global(process_set)


def _stacks(stack: bool | None) -> bool:
    return not current.job().settings.allgather_concatenates if stack is None else bool(stack)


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
    _require_global(process_set, Kind.ALLGATHER, name)
    if differentiable.is_needed(tensor):
        return differentiable.Allgather.apply(tensor, name, _stacks(stack))  # type: ignore[no-any-return]
    return collectives.allgather(tensor, name, _stacks(stack), wait=True)[0].result()


def allgather_async(
    tensor: torch.Tensor,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
    *,
    stack: bool | None = None,
) -> Handle:
    """Starts an `allgather`, and returns a handle for `poll` and `synchronize`."""
    _require_global(process_set, Kind.ALLGATHER, name)
    return collectives.allgather(tensor, name, _stacks(stack))[0]


def broadcast(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """Returns a copy of the root's tensor, which has this shape and type. Differentiable."""
    _require_global(process_set, Kind.BROADCAST, name)
    if differentiable.is_needed(tensor):
        return differentiable.Broadcast.apply(tensor, root_rank, name)  # type: ignore[no-any-return]
    return collectives.broadcast(tensor, root_rank, name, wait=True).result()


def broadcast_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> torch.Tensor:
    """`broadcast` in place."""
    _require_global(process_set, Kind.BROADCAST, name)
    return collectives.broadcast(tensor, root_rank, name, in_place=True, wait=True).result()


def broadcast_async(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """Starts a `broadcast`, and returns a handle for `poll` and `synchronize`."""
    _require_global(process_set, Kind.BROADCAST, name)
    return collectives.broadcast(tensor, root_rank, name)


def broadcast_async_(
    tensor: torch.Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle:
    """`broadcast_async` in place."""
    _require_global(process_set, Kind.BROADCAST, name)
    return collectives.broadcast(tensor, root_rank, name, in_place=True)


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every rank has called it."""
    _require_global(process_set, Kind.BARRIER, None)
    current.job().engine.barrier()


def _require_handle(handle: Any) -> Handle:
    if not isinstance(handle, Handle):
        raise ValueError(f"expected what an *_async call returned, not {type(handle).__name__}")
    return handle


def poll(handle: Handle) -> bool:
    """Whether `synchronize` would return, or raise, at once."""
    return _require_handle(handle).is_finished()


def synchronize(handle: Handle) -> torch.Tensor:
    """Waits for an asynchronous operation, and returns its result."""
    return _require_handle(handle).result()
