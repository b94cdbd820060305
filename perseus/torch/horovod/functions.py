"""Broadcasts and gathers of models, optimizers and other Python objects."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from perseus.job import current
from perseus.torch import collectives, objects
from perseus.torch.horovod.basics import ProcessSet, global_process_set, require_global

# Well within the core's limit on operations in flight.
_MOST_IN_FLIGHT = 4096


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's `obj`, which must be picklable. The other ranks' `obj` is ignored."""
    name = name or "broadcast_object"
    with objects.refusing_broadcast(name):
        require_global(process_set)
    return objects.broadcast_object(obj, root_rank, name)


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Returns every rank's `obj`, by rank."""
    return objects.allgather_object(obj, name or "allgather_object")


def _broadcast_tensors(named: Sequence[tuple[str, torch.Tensor]], root: int) -> None:
    for first in range(0, len(named), _MOST_IN_FLIGHT):
        handles = [
            collectives.broadcast(tensor, root, name, in_place=True)
            for name, tensor in named[first : first + _MOST_IN_FLIGHT]
        ]
        for handle in handles:
            handle.result()


def _require_same(subject: str, facts: dict[str, str], root: int, name: str) -> None:
    """Checks first, so that a mismatch leaves nothing half overwritten."""
    objects.require_same(subject, {**facts, "root_rank": str(root)}, name)
    collectives.require_rank(root)


def _by_name(params: Any) -> dict[str, Any]:
    if isinstance(params, (torch.Tensor, str)) or not isinstance(params, Iterable):
        raise ValueError(f"params must be a dict or a list, not {type(params).__name__}")
    pairs = params.items() if isinstance(params, Mapping) else params
    named: dict[str, Any] = {}
    for index, item in enumerate(pairs):
        key, value = item if isinstance(item, tuple) else (None, item)
        named[f"parameter {index}" if key is None or str(key) in named else str(key)] = value
    return named


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Overwrites tensors with the root's.

    `params` is a `state_dict()`, `named_parameters()` or `parameters()`, or a list of such items.
    An entry of a dict that is no tensor is replaced in the dict.
    """
    with objects.refusing_comparison("broadcast_parameters"):
        named = _by_name(params)
        others = [name for name, value in named.items() if not isinstance(value, torch.Tensor)]
        if others and not isinstance(params, MutableMapping):
            raise ValueError(f"{others[0]!r} is no tensor, and cannot be overwritten")
        facts = {name: objects.describe(value) for name, value in named.items()}
    _require_same("what broadcast_parameters is given", facts, root_rank, "broadcast_parameters")

    _broadcast_tensors([(name, named[name]) for name in sorted({*named} - {*others})], root_rank)
    if others and isinstance(params, MutableMapping):
        rest = {key: value for key, value in params.items() if not isinstance(value, torch.Tensor)}
        params.update(objects.broadcast_object(rest, root_rank, "broadcast_parameters"))


def broadcast_optimizer_state(optimizer: Any, root_rank: int, model: Any = None) -> None:
    """Gives this optimizer the root's state and options, whatever state it had before.

    No step is taken to create state, so `model`, which Horovod needs for that, is not used.
    """
    with objects.refusing_comparison("broadcast_optimizer_state"):
        groups = optimizer.param_groups
        parameters = [parameter for group in groups for parameter in group["params"]]
    facts = {
        f"parameter {index} of group {number}": objects.describe(parameter)
        for number, group in enumerate(groups)
        for index, parameter in enumerate(group["params"])
    }
    _require_same("the optimizer's parameters", facts, root_rank, "broadcast_optimizer_state")

    # Not load_state_dict(): it would cast the state to the parameters' types, on some ranks only.
    index_of = {id(parameter): index for index, parameter in enumerate(parameters)}
    own_gpu = next((parameter.device for parameter in parameters if parameter.is_cuda), "cuda")
    transferred: dict[int, torch.Tensor] = {}

    def leave_out(value: Any) -> Any:
        """Tensors travel beside the pickle, with no copy."""
        if id(value) in index_of:
            return index_of[id(value)]
        if type(value) is not torch.Tensor or value.layout is not torch.strided:
            return None
        transferred[id(value)] = value
        return id(value), value.shape, value.dtype, value.stride(), value.is_cuda

    def put_back(reference: Any) -> torch.Tensor:
        if isinstance(reference, int):
            return parameters[reference]  # type: ignore[no-any-return]
        key, shape, dtype, strides, is_cuda = reference
        if key not in transferred:
            device = own_gpu if is_cuda else "cpu"
            transferred[key] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return transferred[key]

    options = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    options, state = objects.broadcast_object(
        (options, list(optimizer.state.items())), root_rank, "optimizer state", leave_out, put_back
    )
    named = [(f"optimizer state {i}", tensor) for i, tensor in enumerate(transferred.values())]
    _broadcast_tensors(named, root_rank)
    if current.job().placement.rank != root_rank:
        for group, root_options in zip(groups, options):
            group.update(root_options)
        optimizer.state.clear()
        optimizer.state.update(state)
