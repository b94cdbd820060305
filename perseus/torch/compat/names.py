"""Private names of torch that Perseus only calls or reads."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

__all__ = ["BatchNorm"]

_torch: Any = torch

# Of a sparse tensor that need not be coalesced.
indices, values, nnz = _torch.Tensor._indices, _torch.Tensor._values, _torch.Tensor._nnz
version = operator.attrgetter("_version")

foreach_add, foreach_add_ = _torch._foreach_add, _torch._foreach_add_
foreach_mul, foreach_mul_ = _torch._foreach_mul, _torch._foreach_mul_
foreach_div, foreach_norm = _torch._foreach_div, _torch._foreach_norm
foreach_addcmul_, foreach_sqrt_ = _torch._foreach_addcmul_, _torch._foreach_sqrt_

# GradScaler leaves unscaling and skipping to the `step()` of an optimizer that has this attribute.
HANDLES_SCALING = "_step_supports_amp_scaling"


def raw_stream(device: int) -> int:
    return _torch._C._cuda_getCurrentRawStream(device)  # type: ignore[no-any-return]


def step_pre_hooks(optimizer: Any) -> dict[int, Any] | None:
    return getattr(optimizer, "_optimizer_step_pre_hooks", None)


def make_innermost(optimizer: Any, pre_hook: int, post_hook: int) -> None:
    """Has these step hooks run next to the update, inside all others."""
    optimizer._optimizer_step_pre_hooks.move_to_end(pre_hook)
    optimizer._optimizer_step_post_hooks.move_to_end(post_hook, last=False)


def mark_hooked(step: Any) -> None:
    """Or torch would wrap this `step` in the step hooks a second time."""
    step.hooked = True
