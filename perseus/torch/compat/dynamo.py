"""Keeps torch.compile out of Perseus, and optimizers' step hooks alive under it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from perseus import _after_import
from perseus.torch.compat import release

_COMPILER = "torch._dynamo"
_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """The compiler skips Perseus's own frames. This also keeps it from all that they call."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def install() -> None:
    _after_import.call(_COMPILER, _adapt)


def _adapt() -> None:
    compiler = sys.modules[_COMPILER]
    rules = compiler.skipfiles if hasattr(compiler, "skipfiles") else compiler.trace_rules
    for package in ("runtime", "rendezvous", "transport"):
        rules.add(f"perseus.{package}")
    rules.add("perseus.torch")
    if release.is_before(2, 3):
        _keep_step_hooks(compiler.eval_frame.TorchPatcher)


def _keep_step_hooks(patcher: Any) -> None:
    """The first `torch.compile` strips them from all of torch's optimizers."""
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
