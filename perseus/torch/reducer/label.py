"""How the ranks' optimizers find each other, whatever else one rank has built or copied.

They are matched by their first parameter's name. Two may share that, so the first vote also tells
them apart by their age, and gives the label a number that it keeps.
"""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Hashable

from perseus.torch.reducer.vote import Flag, Number, Vote

_alive: dict[Hashable, weakref.WeakSet[Label]] = collections.defaultdict(weakref.WeakSet)
_counters: dict[Hashable, itertools.count[int]] = collections.defaultdict(itertools.count)


class Label:
    def __init__(self, first_name: str, ranks: tuple[int, ...] | None) -> None:
        self._first_name, self._namesakes = first_name, _alive[first_name, ranks]
        self._ordinal = next(_counters[first_name, ranks])
        self.numbered_in: object = None  # the job and its epoch
        self._namesakes.add(self)

    def release(self) -> None:
        self._namesakes.discard(self)

    def text(self, number: int | None = None) -> str:
        return f"optimizer {'' if number is None else f'{number} '}of {self._first_name}"

    @property
    def proposed_number(self) -> int:
        """From 1 to 255."""
        return self._ordinal % 255 + 1

    def count_rivals(self, epoch: object) -> tuple[int, int]:
        """The younger and the older ones whose votes have the same name in this epoch."""
        rivals = [x for x in self._namesakes if x is not self and x.numbered_in != epoch]
        younger = sum(each._ordinal > self._ordinal for each in rivals)
        return younger, len(rivals) - younger


def is_one_optimizer(vote: Vote) -> bool:
    """Or else the ranks' passes may have reached different ones.

    A rank may have built a further optimizer before this one or after it, so either count of
    rivals can be off. Backward, which loses nothing by waiting, goes by the likelier one alone.
    """
    if Flag.HAS_NO_RIVAL in vote or vote.agrees_on(Number.YOUNGER_RIVALS):
        return True
    return Flag.BACKWARD not in vote and vote.agrees_on(Number.OLDER_RIVALS)
