"""What local steps keep: the weights that the hosts share, and the changes that are under way."""

from __future__ import annotations

import dataclasses
import itertools

import torch

from perseus import _core

Named = dict[str, torch.Tensor]


@dataclasses.dataclass
class Exchange:
    """Of one fragment."""

    due: int  # the step after which it is applied
    snapshots: Named  # this host's weights when it began
    changes: Named  # the shared weights less those; the mean over the ranks, once that has come
    restarts: list[str]  # some rank has loaded or frozen them, so they are only averaged
    overwritten: list[str]  # this rank has loaded them since
    handles: list[_core.Handle] = dataclasses.field(default_factory=list)
    # By maximum over the ranks: a digest of the shared weights, its negative, and `restarts`.
    table: torch.Tensor | None = None
    do_ranks_agree: bool = True

    def wait(self, give_way: int = 0) -> bool:
        if not all(handle.wait(give_way) for handle in self.handles):
            return False
        if self.table is not None:
            most, negative_least, *flags = self.table.tolist()
            self.do_ranks_agree = most == -negative_least
            self.restarts = list(itertools.compress(self.changes, flags))
        return True


@dataclasses.dataclass
class OuterState:
    steps: int = 0
    shared: Named = dataclasses.field(default_factory=dict)  # as of each one's last outer step
    momentum: Named = dataclasses.field(default_factory=dict)
    loaded: set[str] = dataclasses.field(default_factory=set)  # since their last exchange began
    exchanges: list[Exchange] = dataclasses.field(default_factory=list)  # the oldest first

    def without_exchanges(self) -> OuterState:
        """A copy in host memory. No progress is lost: the next exchanges carry it."""
        loaded = self.loaded.union(*(each.restarts for each in self.exchanges))
        return OuterState(self.steps, on_host(self.shared), on_host(self.momentum), loaded)


def on_host(tensors: Named) -> Named:
    """Copies."""
    return {name: each.to("cpu", copy=True) for name, each in tensors.items()}
