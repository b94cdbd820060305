"""The steps of start-up that link the hosts: for the control channel, and for tensors."""

from __future__ import annotations

import contextlib
import functools
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from perseus import _core
from perseus.errors import SettingsError
from perseus.rendezvous.base import SPARE_DESCRIPTORS, Rendezvous
from perseus.settings import Settings, Transport, variable_of
from perseus.transport import between_hosts, interfaces, resources, tcp
from perseus.transport.base import Network, Route
from perseus.transport.placement import Placement

# Beside their sockets, the engine and the network have an epoll, a timer and an eventfd each.
_FIXED_DESCRIPTORS = 12


def choose_transport(settings: Settings, rendezvous: Rendezvous) -> Transport:
    """For a job on several hosts."""
    if settings.transport is Transport.AUTO:
        return Transport.MPI if rendezvous.is_mpi else Transport.TCP
    if settings.transport is Transport.MPI and not rendezvous.is_mpi:
        raise SettingsError(
            f"{variable_of('transport')} is mpi, but the ranks have not met through MPI. That "
            "takes hvd.init() under mpirun, perseusrun --mpi or srun --mpi; or unset the variable"
        )
    return settings.transport


class Linking:
    """All ranks call the same methods together."""

    def __init__(
        self,
        rendezvous: Rendezvous,
        placement: Placement,
        secret: bytes,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._rendezvous, self._placement, self._rank = rendezvous, placement, placement.rank
        self._secret, self._cleanup = secret, cleanup
        self._sockets = 0  # that the streams will take in each direction

    def link_leaders(
        self, listener: socket.socket | None, invitation: Mapping[str, Any]
    ) -> tuple[str, _core.TcpWiring | None]:
        """Returns the address by which this host reaches the others, and a leader's streams."""
        offers = self._rendezvous.everyone(lambda: self._offer_ports(listener, invitation))
        own = offers[self._rank]
        address = next(iter(offers[self._placement.leader].values()))[0]
        streams = {
            int(peer): [(offers[int(peer)][str(self._rank)], source)]
            for peer, (source, _) in own.items()
        }
        self._rendezvous.everyone(lambda: tcp.require_reachable(streams))
        if not streams:
            return address, None
        self._sockets += len(streams)
        most_sockets = tcp.most_control_sockets(len(streams))
        secret = b"control" + self._secret
        return address, self._control_ports.wiring(self._rank, secret, streams, most_sockets)

    def _offer_ports(
        self, listener: socket.socket | None, invitation: Mapping[str, Any]
    ) -> dict[int, tcp.Port]:
        """A leader's call to rank 0 shows by which addresses the two reach each other."""
        with contextlib.ExitStack() as calls:
            links = {}
            if listener:
                links = between_hosts.admit_leaders(listener, self._placement, self._secret, calls)
            elif self._rank == self._placement.leader:
                where = invitation["addresses"], invitation["port"]
                links[0] = calls.enter_context(between_hosts.call(*where, self._secret, self._rank))
            addresses = {peer: between_hosts.own_address(links[peer]) for peer in sorted(links)}
        self._control_ports = tcp.Ports(addresses.values(), self._cleanup)
        return {peer: self._control_ports.at(address) for peer, address in addresses.items()}

    def open_network(self, transport: Transport, route: Route, lanes: int) -> Network:
        with contextlib.ExitStack() as self._on_failure:
            if transport is Transport.MPI:
                self._rendezvous.everyone(
                    functools.partial(self._keep, self._rendezvous.prepare_mpi_network())
                )
            elif transport is Transport.GLOO:
                self._open_gloo(route, lanes)
            else:
                self._open_tcp(route)
            self._on_failure.pop_all()
        return self._network

    def require_descriptors(self) -> None:
        """Streams connect at first use, when it is too late to tell everyone of a shortage."""
        local_links = len(self._placement.local_ranks)
        resources.require_descriptors(2 * self._sockets + local_links + _FIXED_DESCRIPTORS)

    def _keep(self, make: Callable[[], Network]) -> None:
        self._network: Network = make()
        self._on_failure.callback(self._network.close)

    def _open_tcp(self, route: Route) -> None:
        def offer() -> list[tcp.Port]:
            known = interfaces.addresses_by_interface()
            addresses = [known[name][0] if name else route.address for name in route.interfaces]
            self._data_ports = tcp.Ports(addresses, self._cleanup)
            return list(map(self._data_ports.at, addresses))

        def make() -> Network:
            hosts, most = len(placement.hosts), tcp.most_data_sockets()
            count = tcp.streams_for_interface(len(sources), hosts, most)
            streams = {
                peer: list(zip(ports, sources)) * count
                for peer, ports in enumerate(offers)
                if peer != self._rank
            }
            self._sockets += min((hosts - 1) * len(sources) * count, most)
            secret = b"tensors" + self._secret
            return _core.tcp_network(self._data_ports.wiring(self._rank, secret, streams, most))

        placement = self._placement
        offers: Sequence[Sequence[tcp.Port]] = self._rendezvous.everyone(offer)
        sources = [address for address, _ in offers[self._rank]]
        self._rendezvous.everyone(lambda: self._keep(make))

    def _open_gloo(self, route: Route, lanes: int) -> None:
        """Gloo waits minutes for a rank that has failed, so all that can fail comes first."""

        def make() -> Network:
            from perseus.transport.gloo import DEVICE_DESCRIPTORS, GlooNetwork

            size = self._placement.size
            each = len(route.interfaces) * (size - 1 + DEVICE_DESCRIPTORS)
            resources.require_descriptors(lanes * each + SPARE_DESCRIPTORS)
            return GlooNetwork(self._rank, size, route, lanes)

        def connect(lane: int) -> None:
            network: Any = self._network
            network.connect_lane(self._rendezvous.address_store(f"lane/{lane}"))

        self._rendezvous.everyone(lambda: self._keep(make))
        for lane in range(lanes):
            self._rendezvous.everyone(functools.partial(connect, lane))
