"""What local steps keep: the weights that the hosts share, and the changes that are under way."""

from __future__ import annotations

import dataclasses

import torch

from perseus import _core
from perseus.torch.reducer.vote import Vote

Named = dict[str, torch.Tensor]


@dataclasses.dataclass
class Exchange:
    """Of one fragment."""

    due: int  # the step after which it is applied
    snapshots: Named  # this host's weights when it began
    changes: Named  # of the shared weights less those; the mean of all ranks', once it has come
    handles: list[_core.Handle] = dataclasses.field(default_factory=list)
    check: Vote | None = None  # of the shared weights

    def wait(self) -> None:
        for handle in self.handles:
            handle.wait()


@dataclasses.dataclass
class OuterState:
    steps: int = 0
    shared: Named = dataclasses.field(default_factory=dict)  # as of each one's last outer step
    momentum: Named = dataclasses.field(default_factory=dict)
    exchanges: list[Exchange] = dataclasses.field(default_factory=list)  # the oldest first

    def common_part(self) -> OuterState:
        """A copy in host memory of what all ranks have alike.

        No progress is lost with an exchange: the next one has its changes too.
        """
        return OuterState(self.steps, on_host(self.shared), on_host(self.momentum))


def on_host(tensors: Named) -> Named:
    """Copies."""
    return {name: each.to("cpu", copy=True) for name, each in tensors.items()}
