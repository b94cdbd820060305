"""Links the leader of every other host to rank 0, over TCP. The port closes once they are in."""

from __future__ import annotations

import contextlib
import errno
import socket
from collections.abc import Sequence

from perseus.errors import SettingsError, StartError
from perseus.transport import handshake, resources
from perseus.transport.placement import Placement

_ATTEMPT_SECONDS = 5.0


def listen(address: str | None, port: int, must_have_port: bool) -> socket.socket:
    """Listens on one address or on all, and on a free port if `port` is taken and may be."""
    dual = address is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in (address or "") else socket.AF_INET
    try:
        return socket.create_server(
            (address or "", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual
        )
    except OSError as error:
        if must_have_port and not resources.is_shortage(error):
            raise SettingsError(
                f"PERSEUS_MASTER_PORT is {port}, which cannot be used: {error.strerror}. "
                "Choose another port, or unset the variable"
            ) from None
        if error.errno != errno.EADDRINUSE or port == 0:
            raise
    return listen(address, 0, False)


def hold_port() -> socket.socket:
    """Linux gives its port to no connection, and yet lets a server listen there."""
    held = socket.socket()
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("", 0))
    return held


def admit_leaders(
    listener: socket.socket, placement: Placement, secret: bytes, cleanup: contextlib.ExitStack
) -> dict[int, socket.socket]:
    leaders = [ranks[0] for ranks in placement.hosts[1:]]
    links = handshake.admit(listener, secret, leaders, cleanup)
    for link in links.values():
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return links


def call(
    addresses: Sequence[str], port: int, secret: bytes, rank: int, callee: str = "rank 0"
) -> socket.socket:
    """Tries the addresses in turn. Only the real callee can finish the handshake."""
    failures = []
    for address in addresses:
        with contextlib.ExitStack() as attempt:
            try:
                link = socket.create_connection((address, port), _ATTEMPT_SECONDS)
                attempt.enter_context(link)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                handshake.greet(link, secret, rank)
            except OSError as error:
                if resources.is_shortage(error):
                    raise
                failures.append(f"{address} ({error.strerror or 'no valid answer'})")
            else:
                attempt.pop_all()
                return link
    raise StartError(
        f"cannot reach {callee} on port {port} at {', '.join(failures) or 'any address'}. Check "
        "the firewall, or set PERSEUS_GLOO_NETWORK_INTERFACE to an interface that all hosts share"
    )


def own_address(link: socket.socket) -> str:
    """The address of the interface that a link goes through."""
    return str(link.getsockname()[0]).removeprefix("::ffff:")
