"""AIAK_FUSED_OPTIMIZER: an optimizer's options ask for torch's fastest update, but only during a
step. So its checkpoint stays as it is, and loads where there is no such update.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from perseus.torch.ops import shards
from perseus.torch.optim import extensions
from perseus.torch.optim.extensions import OptimizerExtension, Order

_FLAGS = ("fused", "foreach")


def choose(optimizer: Any, fuses: bool) -> None:
    found = extensions.of(optimizer).find(FusedStep)
    if fuses and not found and isinstance(optimizer, torch.optim.Optimizer):
        extensions.add(optimizer, FusedStep())
    elif found and not fuses:
        found.after_update()
        extensions.of(optimizer).remove(found)


class FusedStep(OptimizerExtension):
    order = Order.FUSED_STEP

    def __init__(self) -> None:
        self._usual: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def before_update(self, optimizer: Any, has_closure: bool) -> None:
        self.after_update()  # of one that has raised
        for group in optimizer.param_groups:
            is_settled = group.get("fused") or group.get("differentiable")
            if "foreach" in group and not (is_settled or torch.is_tensor(group.get("lr"))):
                self._usual.append((group, {flag: group[flag] for flag in _FLAGS if flag in group}))
                # A closure's gradients are not there yet to be looked at.
                fuses = "fused" in group and not has_closure and _can_fuse(optimizer, group)
                group.update({"fused": True, "foreach": False} if fuses else {"foreach": True})

    def after_update(self) -> None:
        while self._usual:
            group, flags = self._usual.pop()
            group.update(flags)


def _can_fuse(optimizer: Any, group: dict[str, Any]) -> bool:
    """Fused kernels take all of a parameter's tensors to lie alike in memory."""
    kind = next(
        each for each in type(optimizer).__mro__ if each.__module__.startswith("torch.optim")
    )
    used = [each for each in group["params"] if each.grad is not None]
    states = [optimizer.state.get(each, {}) for each in used]
    if len({state.get("momentum_buffer") is None for state in states}) > 1:  # SGD's cannot mix them
        return False
    for parameter, state in zip(used, states):
        alike = [each for each in state.values() if torch.is_tensor(each) and each.dim()]
        if parameter.grad.is_sparse or not shards.has_no_gaps(parameter):
            return False
        if any(each.stride() != parameter.stride() for each in (parameter.grad, *alike)):
            return False
        if not _has_kernel(kind, parameter.device, parameter.dtype):
            return False
    for parameter, state in zip(used, states):
        if torch.is_tensor(state.get("step")):
            state["step"] = state["step"].to(parameter.device, torch.float32)
    return True


@functools.cache
def _has_kernel(kind: Any, device: torch.device, dtype: torch.dtype) -> bool:
    """It depends on the version of torch, so it is tried."""
    if device.type == "cpu" and dtype.itemsize < 4:  # torch 2.13's SGD skips most elements
        return False
    probe = torch.zeros(1, device=device, dtype=dtype, requires_grad=True)
    probe.grad = torch.zeros_like(probe)
    try:
        kind([probe], lr=0.1, fused=True).step()
    except (RuntimeError, TypeError, ValueError):
        return False
    return True
