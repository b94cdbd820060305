"""The sets of ranks that run collectives together: the whole job, and its process sets."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

from perseus import _core
from perseus.settings import Settings
from perseus.transport.placement import Placement

Ranks = tuple[int, ...]

_REPLAY_TAG = 32767  # the highest that the core takes


@dataclasses.dataclass(frozen=True, eq=False)
class Communicator:
    """Some ranks, this one among them."""

    ranks: Ranks
    index: int
    channel: _core.Channel

    @property
    def size(self) -> int:
        return len(self.ranks)

    def collector(self) -> Communicator:
        """Takes the members of a group, in place of submitting them."""
        return Communicator(self.ranks, self.index, self.channel.collector())


@dataclasses.dataclass(frozen=True)
class Listing:
    """A communicator as every rank knows it, in it or not."""

    id: int  # as in Horovod, a removed communicator's is used again
    serial: int  # the core's, which never is
    ranks: Ranks
    comm: Communicator | None


class Communicators:
    def __init__(self, engine: _core.Engine, placement: Placement, settings: Settings) -> None:
        rank, size, replays = placement.rank, placement.size, settings.replays
        self._engine = engine
        self._rank = rank
        self._serial = 0
        self._free_ids: collections.deque[int] = collections.deque()
        self.world = Communicator(tuple(range(size)), rank, _core.Channel(engine, 0))
        self.by_ranks = {self.world.ranks: Listing(0, 0, self.world.ranks, self.world)}

        # A rank that has joined misses what the others arrange meanwhile, such as buckets. When all
        # are back, arrangements that one may have missed are void, and the epoch rises.
        self.arranged_without_some = False
        self.epoch = 0
        self.joins = 0

        # All ranks again, on a lane that needs no negotiation. It serves one user at a time.
        self.replay_channel = self._open_replay_lane() if replays and size > 1 else None
        self.replay_user: Callable[[], Any] = lambda: None  # a weak reference

        # This host's ranks. It is no process set of the program's, and takes none of their ids.
        is_needed = settings.local_steps and len(placement.hosts) > 1
        self.host = self._open_host(placement) if is_needed else None

    def _open_host(self, placement: Placement) -> Communicator:
        index = placement.host_of_rank[self._rank]
        ranks, serial = tuple(placement.hosts[index]), self._serial + 1 + index
        self._serial += len(placement.hosts)
        self._engine.add_set(serial, ranks, 0, False, 0)  # a tag is only for the network
        return Communicator(ranks, ranks.index(self._rank), _core.Channel(self._engine, serial))

    def _open_replay_lane(self) -> _core.Channel:
        self._serial += 1
        self._engine.add_set(self._serial, self.world.ranks, _REPLAY_TAG, True, 0)
        return _core.Channel(self._engine, self._serial)

    def add(self, ranks: Ranks) -> Listing:
        """All ranks call this with the same, rising ranks."""
        self._serial += 1
        id = self._free_ids[0] if self._free_ids else len(self.by_ranks)
        name, comm = "adding a process set", None
        if self._rank in ranks:
            try:
                self._engine.add_set(self._serial, ranks, id, False, 0)
            except Exception as error:
                self.world.channel.refuse(_core.Kind.BARRIER, name, f"raised: {error}")
                raise
            comm = Communicator(
                ranks, ranks.index(self._rank), _core.Channel(self._engine, self._serial)
            )
        self.world.channel.barrier(name)
        if self._free_ids:
            self._free_ids.popleft()
        self.by_ranks[ranks] = Listing(id, self._serial, ranks, comm)
        return self.by_ranks[ranks]

    def open(self, number: int, ranks: Ranks, tag: int, whole: int = 0) -> None:
        """In place of `add`, for a set that only its own ranks know of. They choose a number from 1
        that no set has had, and a tag that none has now. It is released with the set `whole`.
        """
        self._engine.add_set(self._serial_of(number), ranks, tag, False, self._serial_of(whole))

    def channel_of(self, number: int) -> _core.Channel:
        return _core.Channel(self._engine, self._serial_of(number))

    def release(self, number: int) -> None:
        """For a helper's thread. It waits until all ranks of the set have called it."""
        self._engine.release_set(self._serial_of(number))

    def _serial_of(self, number: int) -> int:
        return number and self._serial + number

    def remove(self, listing: Listing) -> None:
        """All ranks call this with the same one."""
        self._engine.remove_set(listing.serial)
        del self.by_ranks[listing.ranks]
        self._free_ids.append(listing.id)
