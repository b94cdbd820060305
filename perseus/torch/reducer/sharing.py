"""Parameters that are in several optimizers.

One of them, the holder, has a parameter's hooks and the history of its gradient. Another leaves
that gradient alone until its own `synchronize()`, where the ranks first finish the holder's round.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Protocol

from perseus.torch.reducer.gradient import Gradient
from perseus.torch.reducer.vote import Flag, Vote


class Holder(Protocol):
    @property
    def is_busy(self) -> bool:
        """It has seen a pass since its last step."""

    def synchronize(self) -> None: ...


class Sharing:
    def __init__(self) -> None:
        self.holders: Collection[Holder] = ()
        self.held: Collection[Gradient] = ()
        self.take_over: Callable[[], None] = lambda: None  # from holders that other ranks lack
        self.has_twins = self.is_settled = False  # the latter, in this `synchronize()`

    def flags(self, stage: Flag) -> set[Flag]:
        if not self.holders:
            return {Flag.HAS_NO_HOLDER}
        is_due = stage is Flag.STEP and not self.is_settled
        return {Flag.HOLDER_IS_BUSY} if is_due and any(x.is_busy for x in self.holders) else set()

    def left_out(self, flags: Collection[Flag]) -> Collection[Gradient]:
        return () if Flag.STEP in flags and Flag.HOLDER_IS_BUSY not in flags else self.held

    def settle(self, vote: Vote) -> None:
        """All ranks call this. One may have freed an optimizer that another has not collected."""
        self.is_settled = True
        if Flag.HAS_NO_HOLDER in vote:
            return self.take_over()
        for holder in self.holders:
            holder.synchronize()
