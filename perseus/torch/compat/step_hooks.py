"""Keeps optimizers' step hooks running. Before torch 2.3, the first `torch.compile` strips them
from all of torch's optimizers, and sharding, O2, and DDP's NaN check and accumulation rest on them.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch

from perseus import _after_import
from perseus.torch.compat import release

_COMPILER = "torch._dynamo.eval_frame"


def keep_through_compile() -> None:
    if release.is_before(2, 3):
        _after_import.call(_COMPILER, _follow_compiler)


def _follow_compiler() -> None:
    patcher = sys.modules[_COMPILER].TorchPatcher
    strip = patcher.patch

    @functools.cache
    def patch() -> None:
        strip()
        _put_back()

    patcher.patch = staticmethod(patch)
    _put_back()  # the program may have compiled already


def _put_back() -> None:
    base: Any = torch.optim.Optimizer
    hooking = base.profile_hook_step(_put_back).__code__

    def runs_hooks(step: Any) -> bool:
        return getattr(step, "__code__", None) is hooking

    for kind in vars(torch.optim).values():
        is_marked = getattr(getattr(kind, "step", None), "hooked", False)
        if is_marked and not runs_hooks(inspect.unwrap(kind.step, stop=runs_hooks)):
            kind.step = base.profile_hook_step(kind.step)
