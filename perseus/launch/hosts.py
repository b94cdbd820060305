"""Lists of hosts, as people write them."""

from __future__ import annotations

import codecs
import dataclasses
import ipaddress
import itertools
import os
import re
from collections.abc import Iterable

from perseus.launch import bounds
from perseus.quoting import first_few, quote

_ENTRY = re.compile(
    r"""(?P<user>\w[\w.$\\@-]*@)?
    (?:\[(?P<bracketed>[^\]\s]+)\] | (?P<name>\w[\w.-]*))
    (?:(?:\s*:\s*|\s+(?:(?:slots|cpu|count)\s*=\s*)?)(?P<slots>\d+))?
    (?:\s+max[-_]slots\s*=\s*(?P<most>\d+))?""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_MOST_DISCOVERED_SLOTS = 256  # "Error: 503" has the form of a host too
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))


@dataclasses.dataclass(frozen=True)
class Host:
    login: str  # as ssh takes it
    slots: int

    @property
    def user(self) -> str:
        return self.login.rpartition("@")[0]

    @property
    def name(self) -> str:
        return self.login.rpartition("@")[2]


def _is_ipv6(text: str) -> bool:
    try:
        return ipaddress.ip_address(text).version == 6
    except ValueError:
        return False


def _parse(entry: str, where: str, slots: int) -> Host:
    if len(entry) > bounds.LONGEST_HOST_ENTRY:
        raise ValueError(f"{where}: {quote(entry)} has over {bounds.LONGEST_HOST_ENTRY} characters")
    first, *rest = entry.split()
    found = _ENTRY.fullmatch(" ".join([f"[{first}]" if _is_ipv6(first) else first, *rest]))
    if not found or (found["bracketed"] and not _is_ipv6(found["bracketed"])):
        raise ValueError(f"{where}: {quote(entry)} is not of the form HOST, HOST:N or HOST slots=N")
    login = (found["user"] or "") + (found["name"] or found["bracketed"])
    return Host(login, int(found["slots"] or found["most"] or slots))


def _merge(entries: Iterable[tuple[str, str]], source: str | None, slots: int = 1) -> list[Host]:
    """A host that comes again adds its slots, as in the node files of batch systems."""
    hosts: dict[str, Host] = {}
    counts = itertools.count(1)
    for where, text in entries:
        for entry in filter(None, map(str.strip, text.translate(_INVISIBLE).split(","))):
            if next(counts) > bounds.MOST_RANKS:
                raise ValueError(f"{where}: there are over {bounds.MOST_RANKS} entries")
            host = _parse(entry, where, slots)
            known = hosts.get(host.login.lower(), Host(host.login, 0))
            if known.slots + host.slots > bounds.MOST_RANKS:
                raise ValueError(f"{where}: {quote(entry)} makes over {bounds.MOST_RANKS} slots")
            hosts[host.login.lower()] = Host(known.login, known.slots + host.slots)
    if source and not hosts:
        raise ValueError(f"{source} names no host")
    return list(hosts.values())


def from_list(text: str) -> list[Host]:
    if len(text) > bounds.LARGEST_HOST_LIST:
        raise ValueError(f"-H is larger than {bounds.LARGEST_HOST_LIST >> 10} KiB")
    return _merge([("-H", text)], "-H")


def from_file(path: str | os.PathLike[str]) -> list[Host]:
    source = f"the host file {quote(os.fspath(path))}"
    numbered = enumerate(_lines(bounds.read_file(path, source, bounds.LARGEST_HOST_LIST)), 1)
    return _merge(((f"{source}, line {n}", line) for n, line in numbered if line), source)


def from_discovery(printed: bytes, slots: int) -> list[Host]:
    """There may be none. As for horovodrun, a line that is repeated counts once."""
    lines = dict.fromkeys(line.strip() for line in _lines(printed))
    found = _merge((("its output", line) for line in lines), None, slots)
    for host in found:
        if host.slots > max(slots, _MOST_DISCOVERED_SLOTS):
            raise ValueError(f"{quote(host.login)} would have {host.slots} slots")
    if sum(host.slots for host in found) > bounds.MOST_RANKS:
        raise ValueError(f"there would be over {bounds.MOST_RANKS} slots")
    return found


def _lines(data: bytes) -> list[str]:
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A comment may be in any encoding.
    lines = re.split(r"\r\n?|\n", data.decode("utf-16" if is_wide else "utf-8", "replace"))
    return [line.partition("#")[0] for line in lines]


def fill(hosts: list[Host], size: int) -> list[Host]:
    """The hosts that get ranks, in order, each with as many slots as it gets."""
    used, left = [], size
    for host in hosts:
        used.append(Host(host.login, min(host.slots, left)))
        left -= used[-1].slots
    if left:
        offer = first_few([f"{host.login}:{host.slots}" for host in hosts])
        raise ValueError(
            f"too few slots: {size} ranks are asked for, but the hosts have {size - left} "
            f"({offer}). A host with no number has 1"
        )
    return [host for host in used if host.slots]
