"""Ports for the core's own TCP streams, and how many sockets those may take."""

from __future__ import annotations

import contextlib
import resource
import socket
from collections.abc import Iterable, Mapping, Sequence

from perseus import _core
from perseus.errors import StartError
from perseus.transport import between_hosts, resources

# A cloud limits each connection to a part of the link's rate.
_STREAMS_FOR_INTERFACE = 2
_SHARE_OF_DESCRIPTORS = 4  # a quarter for each direction
_MOST_SOCKETS = 1 << 14
_ROOM_FOR_STRANGERS = 32
_SECONDS_TO_CONNECT = 20.0

Port = tuple[str, int]
# By peer, where each stream connects, and the address from which.
Streams = Mapping[int, Sequence[tuple[Port, str]]]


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
        self, rank: int, secret: bytes, streams: Streams, most_sockets: int
    ) -> _core.TcpWiring:
        peers = {peer: [(*to, source) for to, source in each] for peer, each in streams.items()}
        listeners = [each.fileno() for each in self._listeners.values()]
        return _core.TcpWiring(rank, secret, listeners, peers, most_sockets)


def require_reachable(streams: Streams) -> None:
    """Or else a firewall would show only as a silence, once the job runs."""
    for peer, [((address, port), _), *_] in streams.items():
        try:
            socket.create_connection((address, port), _SECONDS_TO_CONNECT).close()
        except OSError as error:
            if resources.is_shortage(error):
                raise
            raise StartError(
                f"cannot reach rank {peer} on port {port} at {address} "
                f"({error.strerror or 'no answer'}). The firewall must let the hosts call each "
                "other on any port"
            ) from None


def most_data_sockets() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(max(limit // _SHARE_OF_DESCRIPTORS, 2), _MOST_SOCKETS)


def most_control_sockets(peers: int) -> int:
    return peers + _ROOM_FOR_STRANGERS


def streams_for_interface(interfaces: int, hosts: int, most_sockets: int) -> int:
    """As many as can stay open to one rank of every other host."""
    return max(min(_STREAMS_FOR_INTERFACE, most_sockets // (interfaces * (hosts - 1))), 1)
