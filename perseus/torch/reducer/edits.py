"""Finds out whether the program has changed the gradients since the reducer last did."""

from __future__ import annotations

from collections.abc import Collection

from perseus.torch.compat import names
from perseus.torch.compat.grad_access import Access
from perseus.torch.ops import checksum
from perseus.torch.reducer.gradient import Gradient, are_zero


class Edits:
    """A program that never reaches for `.grad` pays nothing. One that does may only be reading, and
    torch's version counter misses writes through `.data`: so a checksum is taken before it does.
    """

    def __init__(self, gradients: Collection[Gradient]) -> None:
        self.accesses: set[Access] = set()
        self.last: Access | None = None
        self._gradients = gradients
        self._before: tuple[int, int] | None = None
        self._verifies_clips = False

    def verify_clips(self) -> None:
        self._verifies_clips = True
        self.watch()

    def note(self, access: Access) -> None:
        if access is Access.OTHER and Access.CLIP not in self.accesses:
            self.watch()
        self.accesses.add(access)
        self.last = access

    def watch(self) -> None:
        self._before = self._before or (self._versions(), self._checksum())

    def _versions(self) -> int:
        grads = (each.grad for each in self._gradients)
        return sum(names.version(grad) for grad in grads if grad is not None)

    def _checksum(self) -> int:
        return checksum.of(each.grad for each in self._gradients)

    def change_values(self) -> bool:
        """Apart from dropping gradients, which does not depend on their values."""
        if self._verifies_clips and self._before and Access.OTHER not in self.accesses:
            return self._checksum() != self._before[1]
        if Access.CLIP in self.accesses or not self._before:
            return Access.CLIP in self.accesses
        return self._versions() != self._before[0] or self._checksum() != self._before[1]

    def may_zero(self) -> bool:
        """Whether all gradients are zero, and the program can have made them so."""
        is_able = self._before or self.accesses - {Access.CLIP}
        return bool(is_able) and are_zero(each.grad for each in self._gradients)
