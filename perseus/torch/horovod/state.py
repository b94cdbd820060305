"""Gives a model or an optimizer the root's state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from perseus.runtime import current
from perseus.torch.compat import loading
from perseus.torch.horovod import layouts, placeholders
from perseus.torch.ops import collectives, objects
from perseus.torch.optim import extensions
from perseus.torch.optim.substitution import Substitution

# Well within the core's limit on operations in flight.
_MOST_IN_FLIGHT = 4096


def _broadcast_in_place(named: Sequence[tuple[str, torch.Tensor]], root: int) -> None:
    # Only inference mode may write to inference tensors. It lets the others be written to as well.
    with torch.inference_mode():
        parts = [
            (f"{name} (part {index})" if index else name, part)
            for name, tensor in named
            for index, part in enumerate(layouts.dense_parts(tensor))
        ]
        for first in range(0, len(parts), _MOST_IN_FLIGHT):
            handles = [
                collectives.broadcast(part, root, name, in_place=True)
                for name, part in parts[first : first + _MOST_IN_FLIGHT]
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


def _is_extra_state(name: str) -> bool:
    """What `get_extra_state()` returns may differ among ranks in shape, and even in type."""
    return name.rpartition(".")[2] == "_extra_state"


def _own_gpu(values: Iterable[Any]) -> torch.device:
    devices = (each.device for each in values if isinstance(each, torch.Tensor) and each.is_cuda)
    return next(devices, torch.device("cuda"))


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int) -> None:
    """Overwrites tensors, of any type and layout, with the root's.

    `params` is a `state_dict()`, `named_parameters()` or `parameters()`, or a list of such items.
    An entry of a dict that is no tensor is replaced in the dict.

    Some entries of a `state_dict()` are copies, which change while the model does not. For these,
    follow with `model.load_state_dict(params)`:

    - extra state, and the packed weights, scales and zero points of quantized modules;
    - a sparse COO tensor that differs from the root's in `nnz` or in being coalesced, and a
      quantized tensor that has 4 bits or fewer, or another scale or zero point. With
      `state_dict(keep_vars=True)` these are the model's own tensors, and need no loading.
    """
    with objects.refusing_comparison("broadcast_parameters"):
        named = _by_name(params)
        is_mutable = isinstance(params, MutableMapping)
        facts, in_place = {}, {}
        for name, value in named.items():
            if is_mutable and _is_extra_state(name):
                facts[name] = "extra state"
            elif isinstance(value, torch.Tensor):
                facts[name] = layouts.describe(name, value)
                if layouts.has_dense_parts(value):
                    in_place[name] = value
            elif is_mutable:
                facts[name] = objects.describe(value)
            else:
                raise ValueError(f"{name!r} is no tensor, and cannot be overwritten")
    _require_same("what broadcast_parameters is given", facts, root_rank, "broadcast_parameters")

    _broadcast_in_place(sorted(in_place.items()), root_rank)
    loading.announce(in_place.values())
    rest = {name: value for name, value in named.items() if name not in in_place}
    if not rest:
        return
    gpu = _own_gpu(named.values())
    received = objects.broadcast_object(
        rest, root_rank, "broadcast_parameters", layouts.pack, lambda x: layouts.unpack(x, gpu)
    )
    if current.job().placement.rank == root_rank:
        return
    keys = dict(zip(named, params)) if is_mutable else {}
    for name, own in rest.items():
        if layouts.are_alike(own, received[name]):
            layouts.overwrite(own, received[name])
        else:
            params[keys[name]] = received[name]  # type: ignore[index]


def broadcast_optimizer_state(optimizer: Any, root_rank: int, model: Any = None) -> None:
    """Gives this optimizer the root's state and options, whatever state it had before.

    No step is taken to create state. Horovod's step leaves gradients of zero behind, so an
    optimizer with no state gets those too, until training begins. `model` tells which parameters
    belong to sparse embeddings, and get none.
    """
    with objects.refusing_comparison("broadcast_optimizer_state"):
        groups = optimizer.param_groups
        named = {
            f"parameter {index} of group {number}": parameter
            for number, group in enumerate(groups)
            for index, parameter in enumerate(group["params"])
        }
        facts = {name: layouts.describe(name, parameter) for name, parameter in named.items()}
    _require_same("the optimizer's parameters", facts, root_rank, "broadcast_optimizer_state")
    had_state = bool(optimizer.state)
    with torch.inference_mode(False):  # or no later step could change the state
        _broadcast_state(optimizer, list(named.values()), root_rank)
        if not had_state:
            placeholders.leave(optimizer, model)


def _broadcast_state(optimizer: Any, parameters: list[torch.Tensor], root_rank: int) -> None:
    """Not by load_state_dict(), which would cast it to the parameters' types on some ranks only."""
    groups = optimizer.param_groups
    index_of = {id(parameter): index for index, parameter in enumerate(parameters)}
    own_gpu = _own_gpu(parameters)
    transferred: dict[int, torch.Tensor] = {}

    def leave_out(value: Any) -> Any:
        """Dense tensors travel beside the pickle, with no copy."""
        if id(value) in index_of:
            return index_of[id(value)]
        if type(value) is not torch.Tensor or not layouts.is_dense(value):
            return layouts.pack(value)
        transferred[id(value)] = value
        return id(value), value.shape, value.dtype, value.stride(), value.is_cuda

    def put_back(reference: Any) -> torch.Tensor:
        if isinstance(reference, int):
            return parameters[reference]
        if isinstance(reference, layouts.Packed):
            return layouts.unpack(reference, own_gpu)
        key, shape, dtype, strides, is_cuda = reference
        if key not in transferred:
            device = own_gpu if is_cuda else "cpu"
            transferred[key] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return transferred[key]

    options = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    substitution = extensions.of(optimizer).find(Substitution)
    own = substitution.offer() if substitution else (list(optimizer.state.items()), None)
    options, state, rest = objects.broadcast_object(
        (options, *own), root_rank, "optimizer state", leave_out, put_back
    )
    named = [(f"optimizer state {i}", tensor) for i, tensor in enumerate(transferred.values())]
    _broadcast_in_place(named, root_rank)
    if current.job().placement.rank != root_rank:
        for group, root_options in zip(groups, options):
            group.update(root_options)
        if state is not None:
            optimizer.state.clear()
            optimizer.state.update(state)
        if substitution and rest:
            substitution.take(state is not None, rest)
