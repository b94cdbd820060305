"""Ranks compare notes through the groups that have summed their gradients, one group after another.

All ranks take the groups in the order in which they were made. In a mesh, what one rank knows thus
reaches all, and ranks that train nothing together never wait for each other.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from perseus import log
from perseus._core import ReduceOp
from perseus.torch.ddp.backend.membership import Membership
from perseus.torch.ops import objects
from perseus.torch.ops.options import ReduceOptions

Groups = Sequence[Membership]

# Only a gradient can be withdrawn.
_MAXIMUM = ReduceOptions(ReduceOp.MAX, is_gradient=True).for_type(torch.float64).core


def maximum(table: torch.Tensor, name: str, groups: Groups) -> Groups:
    """In place. Returns the groups whose ranks have all taken part."""
    return [each for each in groups if not each.has_ended and _maximum(table, name, each)]


def _maximum(table: torch.Tensor, name: str, group: Membership) -> bool:
    """A rank that makes no step never comes, so this gives way to whatever that one waits for."""
    address, count = table.data_ptr(), table.numel()
    handle = group.comm.channel.allreduce(
        _MAXIMUM, name, (count,), address, address, count, None, table, False
    )
    if not handle.wait(give_way=1):
        handle.withdraw()
        handle.wait()
    if handle.is_withdrawn() and name not in group.missed_checks:
        group.missed_checks.add(name)
        line = (
            f"perseus: the {name} leaves out group {group.name} at a step that not all of its "
            "ranks make"
        )
        log.warning(line)
    return not handle.is_withdrawn()


def gather(own: dict[int, Any], name: str, groups: Groups) -> dict[int, Any]:
    for group in groups:
        parts = objects.allgather_object(own, name, group.comm).values()
        own = {rank: value for part in parts for rank, value in part.items()}
    return own
