"""What the ranks tell each other before a round: one small allreduce of bytes, by maximum."""

from __future__ import annotations

import enum
import struct
from collections.abc import Collection

import torch

from perseus._core import ReduceOp
from perseus.runtime.communicators import Communicator
from perseus.torch.ops.options import ReduceOptions


class Flag(enum.IntEnum):
    """Each is set if any rank sets it. A rank's stage is one of the first three."""

    BACKWARD = 0  # at the end of a pass; more may follow
    READ = 1  # the program is about to use `.grad`
    STEP = 2  # it has no more passes to make
    HOLDS = enum.auto()
    UPDATES = enum.auto()
    NEEDS_PLAN = enum.auto()  # a gradient does not fit the plan
    REORDERS = enum.auto()  # the plan will do, but gradients now arrive in another order
    RECALLED = enum.auto()  # it has thrown away a bucket's result, which others may still hold
    MISLED = enum.auto()  # see History, as for the next two
    MAY_DIFFER = enum.auto()
    UNREAD = enum.auto()
    CHECK_DUE = enum.auto()  # of the replicas
    HAS_NO_RIVAL = enum.auto()  # see Label
    HAS_NO_HOLDER = enum.auto()  # see Sharing, as for the next
    HOLDER_IS_BUSY = enum.auto()


class Number(enum.IntEnum):
    """What a round's vote compares. History has the first three, and Label the next two."""

    POSITION = 0
    BASIS = 1
    EDIT = 2
    YOUNGER_RIVALS = 3
    OLDER_RIVALS = 4
    GPU_ORDER = 5  # of a Replay


_REDUCTION = ReduceOptions(ReduceOp.MAX, is_gradient=True).for_type(torch.uint8).core
_INVERSE = bytes(range(255, -1, -1))
_FLAGS = len(Flag)


class Vote:
    """Of each of `numbers` it tells whether all ranks have the same: only then is the maximum of
    its inverse the inverse of its maximum. `used` is the used map, a byte for each gradient.
    """

    def __init__(
        self,
        comm: Communicator,
        name: str,
        flags: Collection[Flag],
        numbers: tuple[int, ...],
        mark: int = 1,
        used: bytes = b"",
    ) -> None:
        self.stage = min(flags, default=Flag.STEP)
        own = struct.pack(f"<{len(numbers)}Q", *numbers)
        self._width, self._end = len(own), _FLAGS + 2 * len(own) + comm.size
        data = bytearray(_FLAGS) + own + own.translate(_INVERSE) + bytes(comm.size) + used
        for flag in flags:
            data[flag] = 1
        data[self._end - comm.size + comm.index] = mark
        self._data = data
        self.handle = comm.channel.vote(_REDUCTION, name, data)

    def __contains__(self, flag: Flag) -> bool:
        return bool(self._data[flag])

    def agrees_on(self, index: int) -> bool:
        at = _FLAGS + 8 * index
        inverse = self._data[at + self._width : at + self._width + 8]
        return self._data[at : at + 8] == inverse.translate(_INVERSE)

    @property
    def is_final(self) -> bool:
        return Flag.BACKWARD not in self and Flag.READ not in self

    @property
    def marks(self) -> bytearray:
        """By rank. That of a rank which has joined is 0."""
        return self._data[_FLAGS + 2 * self._width : self._end]

    @property
    def used(self) -> bytearray:
        return self._data[self._end :]
