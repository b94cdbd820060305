"""Asks the ranks how they are doing. cpp/monitor/status_server.h has the protocol."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import selectors
import shlex
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from perseus.status import sockets

_MICROSECOND = 1e-6
_CREDENTIALS = struct.Struct("iII")


@dataclasses.dataclass(frozen=True)
class Wait:
    operation: str
    call_site: str
    seconds: float
    in_background: bool


@dataclasses.dataclass(frozen=True)
class Stack:
    is_main: bool
    frames: tuple[str, ...]  # outermost first


@dataclasses.dataclass(frozen=True)
class Rank:
    rank: int
    host: str
    answered: bool = False
    pid: int | None = None
    step: int | None = None
    step_seconds: float | None = None
    seconds_since_step: float | None = None
    share_waited: float | None = None
    share_exposed: float | None = None
    waiting_for: Wait | None = None
    stacks: list[Stack] | None = None


@dataclasses.dataclass(frozen=True)
class Job:
    id: str
    command: str
    ranks: list[Rank]

    @property
    def processes(self) -> set[tuple[str, int | None]]:
        return {(each.host, each.pid) for each in self.ranks if each.answered}


def _rank_from(line: dict[str, Any], host: str) -> Rank:
    wait, elapsed = line.get("waiting"), max(line["elapsed"], 1)
    stacks = [Stack(each["is_main"], tuple(each["frames"])) for each in line.get("stacks", ())]
    return Rank(
        line["rank"],
        host,
        answered=True,
        pid=line["pid"],
        step=line["step"],
        step_seconds=line["step_time"] * _MICROSECOND if "step_time" in line else None,
        seconds_since_step=line["since_last_step"] * _MICROSECOND if line["step"] else None,
        share_waited=line["waited"] / elapsed,
        share_exposed=line["exposed"] / elapsed,
        waiting_for=wait
        and Wait(
            wait["operation"],
            wait["call_site"],
            wait["duration"] * _MICROSECOND,
            wait["is_passive"],
        ),
        stacks=stacks if "stacks" in line else None,
    )


class _Inquiry(contextlib.ExitStack):
    """One job's answers, through any of its ranks on this host."""

    def __init__(self, wants_stacks: bool) -> None:
        super().__init__()
        self._request = b"1" if wants_stacks else b"0"
        self._selector = self.enter_context(selectors.DefaultSelector())
        self.hosts: dict[int, str] = {}
        self.answers: dict[int, dict[str, Any]] = {}
        self.pid: int | None = None  # of a rank that has been called

    @property
    def is_complete(self) -> bool:
        return len(self.answers) == len(self.hosts) > 0

    def call(self, name: str) -> None:
        link = self.enter_context(socket.socket(socket.AF_UNIX))
        link.setblocking(False)
        with contextlib.suppress(OSError):  # it has just ended, or has been frozen for long
            link.connect(f"\0{name}")
            peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            pid, user, _ = _CREDENTIALS.unpack(peer)
            if user == os.geteuid():  # anyone can listen under any name
                link.send(self._request)
                self._selector.register(link, selectors.EVENT_READ, (link, bytearray()))
                self.pid = self.pid or pid

    def listen(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._selector.get_map() and not self.is_complete and time.monotonic() < deadline:
            for key, _ in self._selector.select(deadline - time.monotonic()):
                for line in self._read(*key.data):
                    if "ranks" in line:
                        self.hosts = {each["rank"]: each["host"] for each in line["ranks"]}
                    else:
                        self.answers[line["rank"]] = line

    def _read(self, link: socket.socket, unread: bytearray) -> Iterator[dict[str, Any]]:
        try:
            received = link.recv(1 << 16)
        except OSError:
            received = b""
        if not received:
            self._selector.unregister(link)
        *lines, unread[:] = (unread + received).split(b"\n")
        return (json.loads(line.decode(errors="replace")) for line in lines)


def _command_of(pid: int) -> str:
    with contextlib.suppress(OSError):
        words = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").split("\0")
        return shlex.join(words[:-1])
    return ""


def _ask(id: str, names: Sequence[str], wants_stacks: bool, seconds: float) -> Job | None:
    """The first rank passes the question on. If it is frozen, the others can still answer."""
    with _Inquiry(wants_stacks) as inquiry:
        for called in (names[:1], names[1:]):
            for name in () if inquiry.is_complete else called:
                inquiry.call(name)
            inquiry.listen(seconds / 2)
    if inquiry.pid is None:
        return None
    answers = inquiry.answers
    ranks = [
        _rank_from(answers[rank], host) if rank in answers else Rank(rank, host)
        for rank, host in sorted(inquiry.hosts.items())
    ]
    return Job(id, _command_of(inquiry.pid), ranks)


def ask_all(wants_stacks: bool, seconds: float) -> list[Job]:
    """A job with no ranks has none on this host that answers."""
    found = sockets.find()
    with ThreadPoolExecutor() as pool:
        asked = pool.map(lambda id: _ask(id, found[id], wants_stacks, seconds), found)
    jobs: list[Job] = []
    for job in sorted(filter(None, asked), key=lambda job: -len(job.ranks)):
        # Each of torch's process groups may have a job of its own, among the same processes.
        if not any(set() < job.processes <= wider.processes for wider in jobs):
            jobs.append(job)
    return jobs
