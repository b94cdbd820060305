"""A residual is a tensor that one step hands to the next."""

from __future__ import annotations

import dataclasses

import torch


@dataclasses.dataclass(frozen=True)
class Amount:
    tensor: torch.Tensor
    loss_scale: float
    memory: torch.Tensor | None = None  # with `tensor` at its start; it may be used again

    @property
    def flat(self) -> torch.Tensor:
        assert self.memory is not None
        return self.memory

    def factor_to(self, loss_scale: float) -> float:
        return loss_scale / self.loss_scale


class Residual:
    """Rounds only propose a new value, since a backward pass may never be followed by a step."""

    __slots__ = ("_spare", "kept", "proposed")

    def __init__(self) -> None:
        self.kept: Amount | None = None
        self.proposed: Amount | None = None
        self._spare: torch.Tensor | None = None

    def memory_for(self, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """Two buffers take turns: new pages would cost more than the work that is done on them."""
        spare, self._spare = self._spare, None
        if spare is not None and (len(spare), spare.dtype, spare.device) == (count, dtype, device):
            return spare
        return torch.empty(count, dtype=dtype, device=device)

    def recycle(self, amount: Amount | None) -> None:
        if amount is not None:
            self._spare = amount.memory

    def propose(self, amount: Amount | None) -> None:
        self.recycle(self.proposed)
        self.proposed = amount

    def commit(self) -> None:
        if self.proposed is not None:
            self.kept, self.proposed = self.proposed, self.kept
            self.propose(None)

    def clear(self) -> None:
        self.recycle(self.kept)
        self.kept = None


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """Small gradients would vanish in a sum of fewer than 32 bits."""
    if dtype.is_complex:
        return torch.promote_types(dtype, torch.complex64)
    return dtype if dtype is torch.float64 else torch.float32


def add_into(target: torch.Tensor, grad: torch.Tensor, old: Amount | None, factor: float) -> None:
    """target = grad + factor x old. What waited for a parameter of another shape is void."""
    if old is None or old.tensor.shape != grad.shape:
        target.copy_(grad)
    else:
        torch.add(grad, old.tensor.to(target.device), alpha=factor, out=target)


def finite_marks(tensors: list[torch.Tensor]) -> torch.Tensor:
    """For each tensor 0 if it is finite, or else NaN. A sum is the quickest scan that torch has."""
    return torch.stack([each.sum() for each in tensors]).mul_(0)
