"""Tells when weights are loaded. For `load_state_dict`, torch has hooks only module by module."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

_Observer = Callable[[list[torch.Tensor]], None]
_observers: list[weakref.WeakMethod[_Observer]] = []


def observe(method: _Observer) -> None:
    """While its object lives, the method gets the tensors of each load, or aliases of them."""
    _install()
    _observers.append(weakref.WeakMethod(method, _observers.remove))


def announce(tensors: Iterable[torch.Tensor]) -> None:
    if methods := [method for observer in _observers if (method := observer())]:
        listed = list(tensors)
        for method in methods:
            method(listed)


@functools.cache
def _install() -> None:
    original = torch.nn.Module.load_state_dict

    @functools.wraps(original)
    def load_state_dict(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        announce(self.parameters())
        return result

    torch.nn.Module.load_state_dict = load_state_dict  # type: ignore[method-assign]
