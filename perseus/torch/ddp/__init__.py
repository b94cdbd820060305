"""What `import perseus` adds to torch. It loads the core only when a program uses it."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist

from perseus.torch.compat import release
from perseus.torch.ddp.backend import BACKEND

# Before this, torch frees the Python half of a Work that C++ holds.
_OLDEST_FOR_BACKEND = (2, 7)


@functools.cache
def install() -> None:
    if not dist.is_available():
        return
    from perseus.torch.ddp import beside_nccl, patches

    patches.apply()
    dist.Backend.register_backend(BACKEND, _make_group, extended_api=True, devices=["cpu", "cuda"])
    beside_nccl.install()


def _make_group(options: Any, _: Any) -> dist.ProcessGroup:
    if release.is_before(*_OLDEST_FOR_BACKEND):
        oldest = ".".join(map(str, _OLDEST_FOR_BACKEND))
        raise RuntimeError(
            f'the backend "{BACKEND}" needs torch {oldest} or newer, and this is '
            f'{torch.__version__}. On "gloo" or "nccl", `import perseus` still serves DDP'
        )
    from perseus.torch.ddp.backend.group import Group

    return Group(options)
