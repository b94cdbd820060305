"""What is known of one parameter's gradient."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch

from perseus.torch.compat import grad_access, names, release
from perseus.torch.reducer.residual import Residual

_AMINMAX_MAY_LACK_16_BITS = release.is_before(2, 3)


class Status(enum.Enum):
    OWN = enum.auto()  # `.grad` has only what this rank put there
    HELD = enum.auto()  # the same, and the sync policy has kept it for a later update
    REDUCED = enum.auto()  # it is a round's result
    REOPENED = enum.auto()  # it is this rank's share of that result, and can be added to


OWN, HELD, REDUCED, REOPENED = Status


class PartialResult(Protocol):
    """An algorithm that has left a rank only its shard of a result."""

    def is_shard(self, gradient: Gradient, is_replaced: bool) -> bool:
        """Whether `.grad` is still of that form, as after `p.grad = p.grad / n`."""

    def reopen(self, gradient: Gradient) -> None:
        """Makes `.grad` this rank's share of the result."""

    def gather(self, gradients: Sequence[Gradient]) -> None:
        """All ranks call this, for all such gradients at once."""


class Gradient:
    __slots__ = (
        "arrival", "culprits", "held", "home", "is_late", "name", "parameter",
        "partial", "residual", "result", "status", "twins", "view",
    )  # fmt: skip

    def __init__(self, name: str, parameter: torch.Tensor) -> None:
        self.name, self.parameter = name, parameter
        self.view: torch.Tensor | None = None  # in a DDP bucket; it then stands for `.grad`
        self.home: int | None = None  # the index of that bucket
        self.status = OWN
        self.result: torch.Tensor | None = None  # the `.grad` that a round has left
        self.partial: PartialResult | None = None  # if that has only this rank's shard
        self.culprits: set[int] | None = None  # if the result is not finite: from which ranks
        self.arrival = 0  # rises with each gradient that autograd delivers; 0 before the first
        self.is_late = False  # a pass has changed it after its arrival, so it waits for the end
        self.twins: list[Gradient] = []  # the same, in other optimizers that reduce it alike
        self.held = Residual()  # the sum of the steps since the last update
        self.residual = Residual()  # what compression has not sent yet

    @property
    def grad(self) -> torch.Tensor | None:
        return grad_access.get(self.parameter) if self.view is None else self.view

    def assign(self, grad: torch.Tensor | None) -> None:
        if self.view is None:
            grad_access.put(self.parameter, grad)
        elif grad is not None:
            self.view = grad if grad.is_sparse else self.view.copy_(grad)

    def change(self, method: str, factor: float) -> None:
        """Applies `mul` or `div`. On a sparse tensor, their forms in place miss its aliases."""
        grad = self.grad
        if grad is not None and grad.is_sparse:
            self.assign(getattr(grad.detach(), method)(factor))
        elif grad is not None:
            getattr(grad.detach(), f"{method}_")(factor)

    @property
    def is_dirty(self) -> bool:
        """It holds something that the other ranks have not been sent."""
        return (self.status is OWN or self.status is REOPENED) and self.grad is not None


def grads_of(gradients: Sequence[Gradient]) -> list[torch.Tensor | None]:
    """As `grad` of each, and quicker."""
    get = grad_access.get
    return [get(each.parameter) if each.view is None else each.view for each in gradients]


def elements(grad: torch.Tensor) -> torch.Tensor:
    return names.values(grad) if grad.is_sparse else grad


def extremes(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The least and the greatest, on the tensor's device. A NaN shows in both."""
    if _AMINMAX_MAY_LACK_16_BITS and tensor.is_cpu:
        return tensor.amin(), tensor.amax()
    return torch.aminmax(tensor)


def is_finite(grad: torch.Tensor | None) -> bool:
    return grad is None or bool(elements(grad).isfinite().all())


def are_zero(grads: Iterable[torch.Tensor | None]) -> bool:
    """From the smallest, which mostly settles it."""
    present = sorted((each for each in grads if each is not None), key=torch.Tensor.numel)
    return not any(elements(grad).any() for grad in present)
