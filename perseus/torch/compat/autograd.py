"""Where a backward pass begins and ends, and the hooks on a parameter.

No hook can tell the former: one pass may hold nested ones, may reach no parameter, may raise, or
may be compiled. So the entry to autograd's engine is wrapped.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

_C: Any = torch._C


@dataclasses.dataclass(eq=False)
class Backward:
    """A call of `backward()` or `autograd.grad()`, with the `backward()` calls nested in it."""

    accumulates: bool  # it adds to `.grad`
    exits: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    has_reached_reducer: bool = False
    loss_scale: float = 1.0
    scaled_by: Any = None


_running: list[tuple[int, Backward]] = []  # with the calling thread, innermost last
_observers: list[weakref.WeakMethod[Callable[[Backward], None]]] = []


def current() -> Backward | None:
    """Autograd's thread for a GPU has called no `backward()` itself, and gets the newest."""
    thread, running = threading.get_ident(), _running[::-1]
    newest = running[0][1] if running else None
    return next((backward for caller, backward in running if caller == thread), newest)


def observe(method: Callable[[Backward], None]) -> None:
    """While its object lives, the method is called before each outermost `backward()`."""
    install()
    _observers.append(weakref.WeakMethod(method, _observers.remove))


class _Engine(_C._ImperativeEngine):  # type: ignore[misc]
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        accumulates = kwargs.get("accumulate_grad", False)
        outer = current() if _C._current_graph_task_id() != -1 else None
        if accumulates and outer and outer.accumulates:
            return super().run_backward(*args, **kwargs)
        backward = Backward(accumulates)
        entry = threading.get_ident(), backward
        with backward.exits:
            for observer in _observers[::-1] if accumulates else ():  # the oldest exits first
                if method := observer():
                    method(backward)
            _running.append(entry)
            backward.exits.callback(_running.remove, entry)
            return super().run_backward(*args, **kwargs)


@functools.cache
def install() -> None:
    torch.autograd.Variable._execution_engine = _Engine()


def queue_callback(callback: Callable[[], None]) -> None:
    """For the end of the running pass, in turn with those of DDP."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def is_in_layer_hook() -> bool:
    """Whether autograd is at a parameter or a module, and not at an operation of the model."""
    node = _C._current_autograd_node()
    return node is None or any(kind in node.name() for kind in ("Accumulate", "Hook", "Compiled"))


class ParameterHooks:
    """`before` and `after` surround each addition that autograd makes to the gradient."""

    def __init__(self, parameter: Any, before: Callable[..., Any], after: Any = None) -> None:
        self._parameter, self._identity = parameter, parameter._cdata
        # Hooks need requires_grad only when they are added, and a frozen parameter may thaw.
        trainable, parameter.requires_grad = parameter.requires_grad, True
        self._handles = [parameter.register_hook(unserializable_hook(functools.partial(before)))]
        if after:
            self._handles.append(parameter.register_post_accumulate_grad_hook(after))
        parameter.requires_grad = trainable
        self._lists = [handle.hooks_dict_ref() for handle in self._handles]
        self._before, self._after = self._lists[0], self._lists[-1]
        self._reconnect()

    def refresh(self) -> None:
        """Puts them behind the program's hooks, and back on a parameter that has been swapped."""
        if self._parameter._cdata != self._identity:
            self._reconnect()
        if len(self._before) + len(self._after) > 2:
            for hooks, handle in zip(self._lists, self._handles):
                hooks[handle.id] = hooks.pop(handle.id)  # autograd ignores `move_to_end`

    def _reconnect(self) -> None:
        parameter = self._parameter
        self._identity = parameter._cdata
        for name, hooks in zip(("_backward_hooks", "_post_accumulate_grad_hooks"), self._lists):
            setattr(parameter, name, hooks)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
