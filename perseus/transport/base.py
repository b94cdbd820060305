"""The Python side of the core's Network and Transport (cpp/transport/transport.h)."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Protocol

# A peer's rank, whether this rank sends, and an offset and a length in the transport's buffer.
Transfers = Sequence[tuple[int, bool, int, int]]


@dataclasses.dataclass(frozen=True)
class Route:
    """Where traffic leaves this host: by all the chosen interfaces at once, or else an address."""

    interfaces: Sequence[str | None]  # equally many on all ranks; None stands for the address
    address: str


class Network(Protocol):
    """A rank's links to the other hosts: the core's own, or an adapter with the same methods."""

    def close(self) -> None:
        """Called once no transfer is waited for any more."""
