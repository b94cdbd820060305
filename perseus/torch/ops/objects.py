"""Collectives on Python objects. They are unpickled on arrival, so ranks must trust each other."""

from __future__ import annotations

import functools
import hashlib
import io
import pickle
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from perseus._core import Kind
from perseus.errors import MismatchError
from perseus.runtime import current
from perseus.runtime.communicators import Communicator
from perseus.torch.ops import collectives, handles, rows
from perseus.torch.ops.options import MAXIMUM

_MOST_DIFFERENCES_SHOWN = 5


@functools.cache
def _subclass_with_hook(base: type, method: str) -> type:
    """The hook is the instance's: a class would keep it, and its tensors, until a collection."""
    return type(base.__name__, (base,), {method: lambda self, value: self.hook(value)})


def _make(base: type, method: str, hook: Callable[[Any], Any] | None, *arguments: Any) -> Any:
    if hook is None:
        return base(*arguments)
    made = _subclass_with_hook(base, method)(*arguments)
    made.hook = hook
    return made


def to_bytes(value: Any, persistent_id: Callable[[Any], Any] | None) -> torch.Tensor:
    def dump(pickler_class: Any) -> torch.Tensor:
        stream = io.BytesIO()
        pickler = _make(
            pickler_class, "persistent_id", persistent_id, stream, pickle.HIGHEST_PROTOCOL
        )
        pickler.dump(value)
        return torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)

    try:
        return dump(pickle.Pickler)
    except (pickle.PicklingError, AttributeError):
        # Lambdas and local classes, which Horovod sends with cloudpickle.
        import cloudpickle

        return dump(cloudpickle.CloudPickler)


def from_bytes(data: torch.Tensor, persistent_load: Callable[[Any], Any] | None = None) -> Any:
    stream = io.BytesIO(data.numpy().data)
    return _make(pickle.Unpickler, "persistent_load", persistent_load, stream).load()


def refusing_broadcast(name: str, comm: Communicator | None = None) -> AbstractContextManager[None]:
    """Around what may raise in place of `broadcast_object`."""
    return handles.refusing(Kind.BROADCAST, f"{name}.length", comm)


def broadcast_object(
    value: Any,
    root: int,
    name: str,
    persistent_id: Callable[[Any], Any] | None = None,
    persistent_load: Callable[[Any], Any] | None = None,
    comm: Communicator | None = None,
) -> Any:
    """Returns the root's value; on the root, the very object. The callables are pickle's hooks."""
    is_root = current.job().placement.rank == root
    length = torch.zeros(1, dtype=torch.int64, device="cpu")
    if is_root:
        with refusing_broadcast(name, comm):
            data = to_bytes(value, persistent_id)
        length[0] = len(data)
    collectives.broadcast(length, root, f"{name}.length", in_place=True, wait=True, comm=comm)
    if not is_root:
        data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
    collectives.broadcast(data, root, f"{name}.bytes", in_place=True, wait=True, comm=comm)
    return value if is_root else from_bytes(data, persistent_load)


def allgather_object(
    value: Any, name: str, comm: Communicator, skips_joined: bool = False
) -> dict[int, Any]:
    """The values by rank in the job. With `skips_joined`, ranks that have joined are left out."""
    with handles.refusing(Kind.ALLGATHER, name, comm):
        data = to_bytes(value, None)
    _, gathered = rows.allgather(data, name, comm, wait=True, skips_joined=skips_joined)
    parts = zip(comm.ranks, gathered.output.split(gathered.rows))
    return {rank: from_bytes(part) for rank, part in parts if len(part)}


def refusing_comparison(
    name: str, comm: Communicator | None = None
) -> AbstractContextManager[None]:
    """Around what may raise in place of `require_same`."""
    return handles.refusing(Kind.ALLREDUCE, name, comm)


def require_same(
    subject: str, facts: Mapping[str, str], name: str, comm: Communicator | None = None
) -> None:
    """Raises MismatchError on all ranks unless they all have these facts about these names."""
    comm = comm or current.world()
    digest = hashlib.sha256(repr(sorted(facts.items())).encode()).digest()
    word = int.from_bytes(digest[:7], "little")
    extremes = torch.tensor([word, -word], device="cpu")
    collectives.allreduce(extremes, name, MAXIMUM, in_place=True, wait=True, comm=comm)
    if extremes.sum() != 0:
        raise_differences(subject, allgather_object(dict(facts), name, comm, skips_joined=True))


def raise_differences(subject: str, by_rank: Mapping[int, Mapping[str, str]]) -> None:
    """Raises MismatchError if the ranks' facts differ."""
    first = min(by_rank)
    lines = []
    for key in sorted(set().union(*by_rank.values())):
        said = {rank: facts.get(key, "missing") for rank, facts in by_rank.items()}
        other = next((rank for rank, fact in said.items() if fact != said[first]), None)
        if other is not None:
            lines.append(
                f"\n  {key!r} is {said[first]} on rank {first} and {said[other]} on rank {other}"
            )
    if len(lines) > _MOST_DIFFERENCES_SHOWN:
        more = len(lines) - _MOST_DIFFERENCES_SHOWN
        lines[_MOST_DIFFERENCES_SHOWN:] = [f"\n  and {more} more"]
    if lines:
        raise MismatchError(f"ranks disagree on {subject}:{''.join(lines)}")


def describe(value: Any) -> str:
    """A fact for `require_same`."""
    if isinstance(value, torch.Tensor):
        where = "" if value.is_cpu else f" on {value.device.type}"
        return f"{str(value.dtype).removeprefix('torch.')} of shape {list(value.shape)}{where}"
    return "no tensor"
