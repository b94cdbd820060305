"""The factor by which the running pass's loss was multiplied. Residuals have to follow it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from perseus.torch.compat import autograd

_declared = 1.0


def in_force() -> float:
    backward = autograd.current()
    return _declared * (backward.loss_scale if backward else 1.0)


def declare(scale: float) -> None:
    global _declared
    if not 0 < scale < math.inf:
        raise ValueError(f"the loss scale is {scale}; it must be above 0 and finite")
    _declared = float(scale)


def mark(loss: Any, get_scale: Callable[[], float], scaled_by: object = None) -> None:
    """Tells the backward pass of this loss by how much it has been multiplied, and by whom."""

    def note(_: torch.Tensor) -> None:
        if backward := autograd.current():
            backward.loss_scale, backward.scaled_by = get_scale(), scaled_by

    if torch.is_tensor(loss) and loss.requires_grad:
        autograd.install()
        loss.register_hook(note)
