"""Waiting for operations, and for ranks."""

from __future__ import annotations

from typing import Any

from perseus._core import Kind
from perseus.torch.horovod.process_sets import ProcessSet, comm_of, global_process_set
from perseus.torch.ops.handles import Handle


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Returns once every rank has called it."""
    comm_of(process_set, Kind.BARRIER).channel.barrier("")


def _require_handle(handle: Any) -> Handle:
    if not isinstance(handle, Handle):
        raise ValueError(f"expected what an *_async call returned, not {type(handle).__name__}")
    return handle


def poll(handle: Handle) -> bool:
    """Whether `synchronize` would return, or raise, at once."""
    return _require_handle(handle).is_finished()


def synchronize(handle: Handle | None) -> Any:
    """Waits for an asynchronous operation, and returns its result."""
    # Optimizers written after Horovod's keep None for a gradient that they have not sent.
    return None if handle is None else _require_handle(handle).result()
