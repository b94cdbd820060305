"""The addresses of this host's network interfaces."""

from __future__ import annotations

import fcntl
import ipaddress
import socket
import struct
from pathlib import Path

from perseus.errors import SettingsError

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


def outside_addresses() -> list[str]:
    """Every address by which another host might reach this one."""
    return [
        address
        for addresses in addresses_by_interface().values()
        for address in addresses
        if not ipaddress.ip_address(address).is_loopback
    ]


def name_of(address: str | None) -> str | None:
    known = addresses_by_interface().items()
    return next((name for name, addresses in known if address in addresses), None)


def address_of(interface: str, variable: str) -> str:
    known = addresses_by_interface()
    if interface not in known:
        raise SettingsError(
            f"{variable} names {interface!r}, which is no interface with an address on this host; "
            f"it accepts {', '.join(known)}"
        )
    return known[interface][0]
