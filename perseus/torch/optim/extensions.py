"""What Perseus adds to an optimizer: an ordered list of extensions around its step."""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, TypeVar

import torch

from perseus.torch.compat import names
from perseus.torch.reducer.step_state import Context


class Order(enum.IntEnum):
    """From the outside in."""

    DISTRIBUTION = enum.auto()
    MASTER_WEIGHTS = enum.auto()
    SUBSTITUTION = enum.auto()
    FUSED_STEP = enum.auto()


class OptimizerExtension:
    """The methods are in the order of a step. All ranks call them alike."""

    order: Order
    combines_updates = False  # of the ranks, in place of their gradients

    def before_inspection(self, scaler: Any) -> None:
        """The gradients are about to be searched for an overflow, by a GradScaler or else O2."""

    def after_reduction(self, context: Context) -> None:
        """The ranks have the same gradients."""

    def unscaling(self) -> contextlib.AbstractContextManager[None]:
        """Around the division of the gradients by the loss scale."""
        return contextlib.nullcontext()

    def looking(self) -> contextlib.AbstractContextManager[object]:
        """Around a search of the gradients for an overflow."""
        return contextlib.nullcontext()

    def skips_update(self) -> bool:
        return False

    def before_update(self, optimizer: Any, has_closure: bool) -> None:
        """Inside the program's step hooks. It runs again if `step` calls a parent class's."""

    def after_update(self) -> None:
        """In the reverse order."""

    def after_step(self) -> None:
        """Also of one that made no update."""

    def after_scaler(self) -> None:
        """A GradScaler has made the step, or has skipped it."""

    def master_of(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """All of the weight in more bits than the parameter has, if it keeps that."""
        return None

    def state(self) -> list[MutableMapping[torch.Tensor, Any]]:
        """What it keeps by parameter."""
        return []


_Extension = TypeVar("_Extension", bound=OptimizerExtension)


class Extensions:
    """It is an attribute, which a distributed optimizer shares with the plain one inside it."""

    def __init__(self) -> None:
        self._by_order: dict[Order, OptimizerExtension] = {}
        self._hooks: tuple[int, int] | None = None
        self._told: tuple[Any, bool] = None, False

    def __iter__(self) -> Iterator[OptimizerExtension]:
        return (self._by_order[order] for order in sorted(self._by_order))

    def __reduce__(self) -> Any:
        return Extensions, ()

    def find(self, kind: type[_Extension]) -> _Extension | None:
        return self._by_order.get(kind.order)  # type: ignore[return-value]

    def has(self, order: Order) -> bool:
        return order in self._by_order

    def remove(self, extension: OptimizerExtension) -> None:
        if self._by_order.get(extension.order) is extension:
            del self._by_order[extension.order]

    def add(self, optimizer: Any, extension: OptimizerExtension) -> None:
        """In place of any other of its kind."""
        self._by_order[extension.order] = extension
        if extension.order >= Order.SUBSTITUTION and not self._hooks:
            # These run inside the hooks for all optimizers, which follow a DDP model's steps.
            before = optimizer.register_step_pre_hook(self._before_update)
            self._hooks = before.id, optimizer.register_step_post_hook(self._after_update).id

    def make_innermost(self, optimizer: Any) -> None:
        assert self._hooks
        names.make_innermost(optimizer, *self._hooks)

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for extension in self:
            extension.before_update(optimizer, callable(closure_in(args, kwargs)))

    def _after_update(self, *_: Any) -> None:
        for extension in reversed(list(self)):
            extension.after_update()

    def read(self, found_inf: Any) -> bool:
        """GradScaler makes a new one for each step. To read it again would wait for the update."""
        if found_inf is not self._told[0]:
            self._told = found_inf, bool(found_inf)
        return self._told[1]

    def before_inspection(self, scaler: Any) -> None:
        for extension in self:
            extension.before_inspection(scaler)

    def unscaling(self) -> contextlib.AbstractContextManager[None]:
        return _all_of(extension.unscaling() for extension in self)

    def looking(self) -> contextlib.AbstractContextManager[None]:
        return _all_of(extension.looking() for extension in self)


@contextlib.contextmanager
def _all_of(contexts: Iterable[contextlib.AbstractContextManager[object]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


def of(optimizer: Any) -> Extensions:
    """For reading: those of an optimizer that has none are not kept."""
    return getattr(optimizer, "_extensions", None) or Extensions()


def add(optimizer: Any, extension: OptimizerExtension) -> None:
    vars(optimizer).setdefault("_extensions", Extensions()).add(optimizer, extension)


def is_skipped(optimizer: Any) -> bool:
    """GradScaler calls an optimizer that handles scaling even on a step to skip, and tells it."""
    extensions = of(optimizer)
    is_told = extensions.read(getattr(optimizer, "found_inf", None))
    return is_told or any(each.skips_update() for each in extensions)


def closure_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Of a step hook's arguments, which begin with the optimizer."""
    return args[1] if args[1:] else kwargs.get("closure")


def plain_of(optimizer: Any) -> Any:
    return optimizer._wrapping.plain if hasattr(optimizer, "_wrapping") else optimizer


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return list(itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups))
