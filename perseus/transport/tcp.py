"""Ports for the core's own TCP streams, and how many sockets those may take."""

from __future__ import annotations

import contextlib
import resource
from collections.abc import Iterable, Mapping, Sequence

from perseus import _core
from perseus.transport import between_hosts

# A cloud limits each connection to a part of the link's rate.
_STREAMS_FOR_INTERFACE = 2
_SHARE_OF_DESCRIPTORS = 4  # a quarter for each direction
_MOST_SOCKETS = 1 << 14
_ROOM_FOR_STRANGERS = 32

Port = tuple[str, int]


class Ports:
    """Listens on a free port at each address. The core keeps copies of the sockets."""

    def __init__(self, addresses: Iterable[str], cleanup: contextlib.ExitStack) -> None:
        self._listeners = {
            address: cleanup.enter_context(between_hosts.listen(address, 0, False))
            for address in set(addresses)
        }

    def at(self, address: str) -> Port:
        return address, self._listeners[address].getsockname()[1]

    def wiring(
        self,
        rank: int,
        secret: bytes,
        streams: Mapping[int, Sequence[tuple[Port, str]]],
        most_sockets: int,
    ) -> _core.TcpWiring:
        """By peer, `streams` has where each connects, and the address from which."""
        peers = {peer: [(*to, source) for to, source in each] for peer, each in streams.items()}
        listeners = [each.fileno() for each in self._listeners.values()]
        return _core.TcpWiring(rank, secret, listeners, peers, most_sockets)


def most_data_sockets() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(max(limit // _SHARE_OF_DESCRIPTORS, 2), _MOST_SOCKETS)


def most_control_sockets(peers: int) -> int:
    return peers + _ROOM_FOR_STRANGERS


def streams_for_interface(interfaces: int, hosts: int, most_sockets: int) -> int:
    """As many as can stay open to one rank of every other host."""
    return max(min(_STREAMS_FOR_INTERFACE, most_sockets // (interfaces * (hosts - 1))), 1)
