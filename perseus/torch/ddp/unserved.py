"""Says so if settings for gradients are given, and those travel on a backend of torch's own."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
import torch.distributed as dist

from perseus import log, settings, strategy
from perseus.errors import SettingsError
from perseus.torch.ddp.backend import BACKEND

_CHECKS = "nan_check", "perf_check_steps"

has_seen_ddp = False  # which says by itself when Perseus does not serve it
_is_due = False


def note_group() -> None:
    """It loads the core only if there will be something to say."""
    global _is_due
    environment = strategy.environment()
    if any(settings.is_set(environment, name) for name in (*settings.OF_GRADIENTS, *_CHECKS)):
        _is_due = True
        _watch()


@functools.cache
def _watch() -> None:
    from perseus.torch.ddp import steps

    steps.watch_other_optimizers(_before_update)


def _before_update(optimizer: Any) -> None:
    global _is_due
    if not (_is_due and dist.is_initialized() and dist.get_rank() == 0):
        return
    from perseus.runtime import summary

    parameters = (each for group in optimizer.param_groups for each in group["params"])
    if has_seen_ddp and all(type(each.detach()) is torch.Tensor for each in parameters):
        return
    _is_due = False
    with contextlib.suppress(SettingsError):  # which a job reports when it starts
        chosen = settings.read(strategy.environment())
        is_idle = summary.idle_without_reducer(chosen) | dict.fromkeys(_CHECKS, True)
        idle = summary.of_idle_variables(chosen, "on them", is_idle)
        if idle and BACKEND not in dist.get_backend():
            line = f"perseus: this optimizer's gradients do not pass through Perseus{idle}"
            if chosen.nan_check or chosen.perf_check_steps:
                line += f'. The backend "{BACKEND}" makes the checks'
            log.warning(line)
