"""The addresses of this host's network interfaces."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import itertools
import socket
import struct
from collections.abc import Collection
from pathlib import Path

from perseus.errors import SettingsError
from perseus.quoting import quote

_SIOCGIFADDR = 0x8915
_GLOBAL_SCOPE = "00"


def _ipv4_addresses(interface: str) -> list[str]:
    with socket.socket() as probe:
        try:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        except OSError:
            return []
    return [socket.inet_ntoa(reply[20:24])]


def _ipv6_addresses(interface: str) -> list[str]:
    table = Path("/proc/net/if_inet6")
    rows = [line.split() for line in table.read_text().splitlines()] if table.exists() else []
    return [
        str(ipaddress.IPv6Address(int(row[0], 16)))
        for row in rows
        if row[5] == interface and row[3] == _GLOBAL_SCOPE
    ]


def addresses_by_interface() -> dict[str, list[str]]:
    """Only interfaces that have an address, IPv4 first."""
    found = {
        name: _ipv4_addresses(name) + _ipv6_addresses(name) for _, name in socket.if_nameindex()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def resolve(name: str) -> list[str]:
    try:
        return [
            str(found[4][0]) for found in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        ]
    except (OSError, UnicodeError):
        return []


def outside_addresses(preferred: Collection[str] = ()) -> list[str]:
    """Every address by which another host might reach this one."""
    own = itertools.chain.from_iterable(addresses_by_interface().values())
    outside = [address for address in own if not ipaddress.ip_address(address).is_loopback]
    return sorted(outside, key=lambda address: address not in preferred)


def address_towards(name: str) -> str | None:
    """This host's end of the route to another. Nothing is sent."""
    for address in resolve(name):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 9))
            return str(probe.getsockname()[0])
    return None


def is_outside(address: str) -> bool:
    """Whether the text is an address of this host that another might reach."""
    with contextlib.suppress(ValueError):
        parsed = ipaddress.ip_address(address)
        return not parsed.is_loopback and is_this_host(address)
    return False


def is_this_host(name: str) -> bool:
    if name.lower() in ("localhost", socket.gethostname().lower()):
        return True
    addresses = resolve(name)
    is_loopback = any(ipaddress.ip_address(each).is_loopback for each in addresses)
    return is_loopback or address_towards(name) in addresses


def name_of(address: str | None) -> str | None:
    known = addresses_by_interface().items()
    return next((name for name, addresses in known if address in addresses), None)


def for_gloo(address: str) -> dict[str, str]:
    """torch's Gloo listens where the host's name leads, which on many hosts is loopback.

    This variable then sends it to the interface with the address that the other hosts reach.
    """
    outside = outside_addresses()
    if address not in outside or set(resolve(socket.gethostname())[:1]).intersection(outside):
        return {}
    return {"GLOO_SOCKET_IFNAME": str(name_of(address))}


def address_of(interface: str, variable: str) -> str:
    known = addresses_by_interface()
    if interface not in known:
        raise SettingsError(
            f"{variable} names {quote(interface)}, which is no interface with an address on this "
            f"host; it accepts {', '.join(known)}"
        )
    return known[interface][0]
