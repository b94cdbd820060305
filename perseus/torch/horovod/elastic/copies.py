"""Copies that later training cannot change."""

from __future__ import annotations

import collections
import copy
import pickle
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

_lent: set[int] = set()  # the ids of copies that are being written to disk
_spares = WeakIdKeyDictionary()  # by copy, the lent one whose place it took


def copy_of(value: Any, old: Any = None) -> Any:
    """It uses the memory of `old`, an earlier copy: new pages would be most of a commit's time."""
    if type(value) in (dict, collections.OrderedDict):
        earlier = old if isinstance(old, dict) else {}
        result = copy.copy(value)  # with a state_dict's metadata
        result.update((key, copy_of(each, earlier.get(key))) for key, each in value.items())
        return result
    if is_plain(value):
        return _copy_tensor(value, old)
    try:
        return copy.deepcopy(value)
    except RuntimeError:  # a tensor in the middle of a graph, such as a loss
        import cloudpickle

        return pickle.loads(cloudpickle.dumps(value))


def _copy_tensor(value: torch.Tensor, old: Any) -> torch.Tensor:
    is_lent = id(old) in _lent
    memory = _spares.pop(old, None) if is_lent else old
    fits = is_plain(memory) and _layout(memory) == _layout(value) and not memory.is_inference()
    result: torch.Tensor = memory.copy_(value) if fits else value.clone()
    if is_lent and old.is_cpu:  # a GPU's allocator keeps memory at hand by itself
        _spares[result] = old
    return result


def lend(tensors: Iterable[torch.Tensor]) -> None:
    """Until `give_back`, later copies leave these alone. Two sets of memory then take turns."""
    _lent.update(map(id, tensors))


def give_back(tensors: Iterable[torch.Tensor]) -> None:
    _lent.difference_update(map(id, tensors))


def is_plain(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_quantized or value.is_nested)
    )


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
