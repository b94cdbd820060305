"""Which rank runs on which host."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import socket
from collections.abc import Hashable, Iterable
from pathlib import Path


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def list_ranks(ranks: Iterable[int]) -> str:
    """As the core does: "rank 3", or "ranks 0-2, 5"."""
    rising = sorted(ranks)
    grouped = itertools.groupby(enumerate(rising), lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in run] for _, run in grouped]
    texts = (f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"rank{'s' if rising[1:] else ''} {', '.join(texts)}"


def host_label(own_name: str, given_name: str | None) -> str:
    """A host as messages name it: by its own name, and by the user's if that is another."""
    is_same = given_name in (None, "localhost", own_name, own_name.partition(".")[0])
    return own_name if is_same else f"{own_name} ({given_name})"


def machine_id() -> str:
    """Equal for processes that share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/net')} {socket.gethostname()}"
    except OSError:
        return socket.gethostname()


@dataclasses.dataclass(frozen=True)
class Placement:
    rank: int
    leaders: tuple[int, ...]  # by rank, the lowest rank on its host

    @staticmethod
    def leaders_of(hosts: Iterable[Hashable]) -> tuple[int, ...]:
        """Of whatever tells the ranks' hosts apart."""
        first_on: dict[Hashable, int] = {}
        return tuple(first_on.setdefault(host, rank) for rank, host in enumerate(hosts))

    def count_hosts(self, ranks: Iterable[int]) -> int:
        return len({self.leaders[rank] for rank in ranks})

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

    def for_torch(self, master_address: str, master_port: int) -> dict[str, str]:
        """The variables that torchrun would set."""
        values = {
            "RANK": self.rank,
            "WORLD_SIZE": self.size,
            "LOCAL_RANK": self.local_rank,
            "LOCAL_WORLD_SIZE": len(self.local_ranks),
            "GROUP_RANK": self.host_of_rank[self.rank],
            "GROUP_WORLD_SIZE": len(self.hosts),
            "MASTER_ADDR": master_address,
            "MASTER_PORT": master_port,
        }
        return {name: str(value) for name, value in values.items()}

    @functools.cached_property
    def cross_ranks(self) -> list[int]:
        """The ranks that have this local rank, one for each host that is large enough."""
        return sorted(
            ranks[self.local_rank] for ranks in self.hosts if len(ranks) > self.local_rank
        )
