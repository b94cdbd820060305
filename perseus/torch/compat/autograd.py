"""Where a backward pass begins and ends, and the hooks on a parameter.

No hook can tell the former: one pass may hold nested ones, may reach no parameter, may raise, or
may be compiled. So the entry to autograd's engine is wrapped.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils.hooks import unserializable_hook

_C: Any = torch._C
_MOST_NODES_OF_A_CONSTANT = 32


@dataclasses.dataclass(eq=False)
class Backward:
    """A call of `backward()` or `autograd.grad()`, with the `backward()` calls nested in it."""

    accumulates: bool  # it adds to `.grad`
    roots: Sequence[Any] = ()
    exits: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    loss_scale: float = 1.0
    scaled_by: Any = None

    def is_constant(self) -> bool:
        """Whether the loss is a few operations on what is no parameter, such as a zero."""
        nodes = [getattr(root, "grad_fn", None) for root in self.roots]
        for node in itertools.islice(nodes, _MOST_NODES_OF_A_CONSTANT):
            if isinstance(getattr(node, "variable", None), torch.nn.Parameter):
                return False
            nodes += [each for each, _ in node.next_functions if each] if node else []
        return len(nodes) <= _MOST_NODES_OF_A_CONSTANT


_running: list[tuple[int, Backward]] = []  # with the calling thread, innermost last
_observers: list[weakref.WeakMethod[Callable[[Backward], None]]] = []


def current() -> Backward | None:
    """Autograd's thread for a GPU has called no `backward()` itself, and gets the newest."""
    thread, running = threading.get_ident(), _running[::-1]
    newest = running[0][1] if running else None
    return next((backward for caller, backward in running if caller == thread), newest)


def accumulating() -> Backward | None:
    """For a hook that only a pass which adds to `.grad` can have called."""
    own = current()
    others = (backward for _, backward in _running[::-1] if backward.accumulates)
    return own if own and own.accumulates else next(others, None)


def observe(method: Callable[[Backward], None]) -> None:
    """While its object lives, the method is called before each outermost `backward()`."""
    install()
    _observers.append(weakref.WeakMethod(method, _observers.remove))


def unobserve(method: Callable[[Backward], None]) -> None:
    _observers.remove(weakref.WeakMethod(method))


class _Engine(_C._ImperativeEngine):  # type: ignore[misc]
    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        accumulates = kwargs.get("accumulate_grad", False)
        outer = current() if _C._current_graph_task_id() != -1 else None
        if accumulates and outer and outer.accumulates:
            return super().run_backward(*args, **kwargs)
        backward = Backward(accumulates, args[0] if args else ())
        entry = threading.get_ident(), backward
        with backward.exits:
            backward.exits.callback(setattr, backward, "roots", ())  # it may outlive the graph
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


class ParameterHook:
    """It runs before each addition that autograd makes to the gradient, or after it."""

    def __init__(self, parameter: Any, hook: Callable[..., Any], is_after: bool = False) -> None:
        self.parameter, self._identity = parameter, parameter._cdata
        # A hook needs requires_grad only when it is added, and a frozen parameter may thaw.
        trainable, parameter.requires_grad = parameter.requires_grad, True
        if is_after:
            self._handle = parameter.register_post_accumulate_grad_hook(hook)
        else:
            self._handle = parameter.register_hook(unserializable_hook(functools.partial(hook)))
        parameter.requires_grad = trainable
        self._attribute = "_post_accumulate_grad_hooks" if is_after else "_backward_hooks"
        self.siblings = self._handle.hooks_dict_ref()  # with this one
        setattr(parameter, self._attribute, self.siblings)  # in case it has been swapped already

    def refresh(self) -> None:
        """Puts it behind the program's hooks, and back on a parameter that has been swapped."""
        if self.parameter._cdata != self._identity:
            self._identity = self.parameter._cdata
            setattr(self.parameter, self._attribute, self.siblings)
        # Autograd ignores `move_to_end`.
        self.siblings[self._handle.id] = self.siblings.pop(self._handle.id)

    def remove(self) -> None:
        self._handle.remove()


class HookSet:
    """Many hooks, which mostly need no refresh. Finding that out must be quick."""

    def __init__(self, hooks: Iterable[ParameterHook]) -> None:
        self._hooks = list(hooks)
        self._parameters = [each.parameter for each in self._hooks]
        self._siblings = [each.siblings for each in self._hooks]
        self._seen: tuple[list[int], list[int]] | None = None

    @property
    def has_company(self) -> bool:
        """Whether the program has hooks of the same kind on these parameters."""
        return sum(map(len, self._siblings)) > len(self._siblings)

    def refresh(self) -> None:
        identities = list(map(operator.attrgetter("_cdata"), self._parameters))
        if (identities, list(map(len, self._siblings))) != self._seen:
            for each in self._hooks:
                each.refresh()
            self._seen = identities, [1] * len(self._hooks)
