"""The Python side of the core's Transport (cpp/transport/transport.h)."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import numpy.typing as npt

# A peer's rank, then an offset and a length in the transport's buffer.
Transfers = Sequence[tuple[int, int, int]]


@dataclasses.dataclass(frozen=True)
class Route:
    """Where traffic leaves this host: by all the chosen interfaces at once, or else an address."""

    interfaces: Sequence[str | None]  # equally many on all ranks; None stands for the address
    address: str


class Transport(Protocol):
    """Moves one lane's bytes between hosts. The core calls it from its own threads."""

    buffer: npt.NDArray[np.uint8]

    def start(self, sends: Transfers, receives: Transfers) -> Callable[[], None]:
        """Starts all transfers at once, and returns what waits for them."""

    def branch(self, tag: int) -> Transport:
        """Another transport on the same links, for a tag from 1. It needs no closing."""

    def abort(self) -> None:
        """From another thread: makes the running wait, and every later one, raise."""

    def close(self) -> None:
        """Called once no exchange runs any more."""
