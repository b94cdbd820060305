"""The blocking collectives as autograd functions, with the gradients that Horovod gives them."""

from __future__ import annotations

from typing import Any

import torch

from perseus.job import current
from perseus.torch import collectives
from perseus.torch.formula import AVERAGE, Formula


def is_needed(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.requires_grad and torch.is_grad_enabled()


class Allreduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, name: str | None, formula: Formula) -> torch.Tensor:
        ctx.formula = formula
        return collectives.allreduce(tensor, name, formula, wait=True).result()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return Allreduce.apply(grad, None, ctx.formula), None, None


class Allgather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, name: str | None, stack: bool) -> torch.Tensor:
        _, gathered = collectives.allgather(tensor, name, stack, wait=True)
        ctx.rows, ctx.shape = gathered.rows, tensor.shape
        return gathered.output

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        parts = Allreduce.apply(grad, None, AVERAGE).split(ctx.rows)
        return parts[current.job().placement.rank].reshape(ctx.shape), None, None


class Broadcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, root: int, name: str | None) -> torch.Tensor:
        ctx.root = root
        return collectives.broadcast(tensor, root, name, wait=True).result()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        mean = Allreduce.apply(grad, None, AVERAGE)
        is_root = current.job().placement.rank == ctx.root
        return mean if is_root else torch.zeros_like(mean), None, None
