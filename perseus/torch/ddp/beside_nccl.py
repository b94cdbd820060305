"""What Perseus and torch's groups on NCCL share: one library, which reads its variables once."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from perseus import log
from perseus.torch.compat import distributed

_has_had_group = False


def watch() -> None:
    """This much changes nothing in torch, and is needed under the alias too."""
    from perseus.transport import nccl

    if dist.is_available():
        nccl.is_used_by_torch = _is_used_by_torch


def install() -> None:
    watch()
    distributed.wrap_making_of_groups(_make_group)


def _groups_on_nccl() -> list[Any]:
    groups = distributed.all_groups()
    return [x for x in groups if any(map(distributed.is_nccl, distributed.backends_of(x)))]


def _is_used_by_torch() -> bool:
    return _has_had_group or bool(_groups_on_nccl())


def _make_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _has_had_group
    apply_interface()
    group = original(*args, **kwargs)
    _has_had_group = _is_used_by_torch()
    return group


def apply_interface() -> None:
    """Before torch may make its first communicator. A bad value is reported when a job starts."""
    from perseus import settings
    from perseus.transport import nccl

    chosen = settings.read_or_none(os.environ, "nccl_interfaces") or ()
    if nccl.use_interfaces(chosen) and any(map(distributed.may_have_connected, _groups_on_nccl())):
        log.warn(
            f"{settings.variable_of('nccl_interfaces')} has no effect, since torch has started "
            "NCCL already. Import perseus before init_process_group(), or set NCCL_SOCKET_IFNAME",
            stacklevel=2,
        )
