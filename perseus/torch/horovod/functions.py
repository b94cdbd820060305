"""Broadcasts and gathers of models, optimizers and other Python objects."""

from __future__ import annotations

from typing import Any

from perseus._core import Kind
from perseus.runtime import current
from perseus.torch.horovod.process_sets import ProcessSet, comm_of, global_process_set
from perseus.torch.horovod.state import broadcast_optimizer_state, broadcast_parameters
from perseus.torch.ops import objects

__all__ = [
    "allgather_object",
    "broadcast_object",
    "broadcast_optimizer_state",
    "broadcast_parameters",
]


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's `obj`, which must be picklable. The other ranks' `obj` is ignored."""
    name = name or "broadcast_object"
    comm = comm_of(process_set, Kind.BROADCAST, f"{name}.length")
    return objects.broadcast_object(obj, root_rank, name, comm=comm)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Returns every rank's `obj`, by rank."""
    return list(objects.allgather_object(obj, name or "allgather_object", current.world()).values())
