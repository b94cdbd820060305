"""Which rank runs on which host."""

from __future__ import annotations

import dataclasses
import functools


@dataclasses.dataclass(frozen=True)
class Placement:
    rank: int
    leaders: tuple[int, ...]  # by rank, the lowest rank on its host

    @functools.cached_property
    def hosts(self) -> list[list[int]]:
        """The ranks of each host, beginning with the host of rank 0."""
        by_leader: dict[int, list[int]] = {}
        for rank, leader in enumerate(self.leaders):
            by_leader.setdefault(leader, []).append(rank)
        return list(by_leader.values())

    @functools.cached_property
    def host_of_rank(self) -> list[int]:
        index = {ranks[0]: host for host, ranks in enumerate(self.hosts)}
        return [index[leader] for leader in self.leaders]

    @property
    def local_ranks(self) -> list[int]:
        return self.hosts[self.host_of_rank[self.rank]]

    @property
    def size(self) -> int:
        return len(self.leaders)

    @property
    def leader(self) -> int:
        return self.leaders[self.rank]

    @property
    def local_rank(self) -> int:
        return self.local_ranks.index(self.rank)

    @functools.cached_property
    def cross_ranks(self) -> list[int]:
        """The ranks that have this local rank, one for each host that is large enough."""
        return sorted(
            ranks[self.local_rank] for ranks in self.hosts if len(ranks) > self.local_rank
        )
