"""Finds the ranks that share this host, and shares memory with them.

Host names prove nothing: containers repeat them, and a machine may have several. Two ranks are on
one host if one can connect to the other's abstract Unix socket.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
from collections.abc import Mapping, Sequence

from perseus import _core
from perseus.transport import handshake, resources
from perseus.transport.placement import Placement


class HostLinks:
    def __init__(self, rank: int, cleanup: contextlib.ExitStack) -> None:
        self._rank = rank
        self._cleanup = cleanup
        self.links: dict[int, socket.socket] = {}
        self.memory_fd = self.wake_fd = -1

    def listen(self) -> str:
        name = f"perseus-{secrets.token_hex(12)}"
        self._listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind("\0" + name)
        self._listener.listen(socket.SOMAXCONN)
        return name

    def find_leader(self, names: Mapping[int, str]) -> int:
        """The lowest rank that can be reached, given what `listen` returned on lower ranks."""
        for rank, name in names.items():
            connection = socket.socket(socket.AF_UNIX)
            try:
                connection.connect("\0" + name)
            except ConnectionRefusedError:
                connection.close()
            else:
                self.links[rank] = self._cleanup.enter_context(connection)
                return rank
        return self._rank

    def connect(self, placement: Placement, secret: bytes) -> None:
        """Links each rank to its leader, who hands out the host's memory."""
        try:
            if placement.leader == self._rank:
                self._lead(placement.local_ranks[1:], secret)
            else:
                self._follow(placement.leader, secret)
        except Exception:
            for link in self.links.values():
                link.close()  # or the other end would wait until its timeout
            raise
        finally:
            self._listener.close()

    def _lead(self, followers: Sequence[int], secret: bytes) -> None:
        resources.require_descriptors(len(followers) + 2)
        self.links = handshake.admit(self._listener, secret, followers, self._cleanup)
        self._own(_core.new_memory_fd(), _core.new_wake_fd())
        for link in self.links.values():
            socket.send_fds(link, [b"m"], [self.memory_fd, self.wake_fd])

    def _follow(self, leader: int, secret: bytes) -> None:
        link = self.links[leader]
        link.settimeout(handshake.TIMEOUT_SECONDS)
        handshake.greet(link, secret, self._rank)
        resources.require_descriptors(2)  # the kernel would drop them in silence
        _, fds, _, _ = socket.recv_fds(link, 1, 2)
        if len(fds) != 2:
            raise ConnectionError(f"rank {leader} did not share its memory")
        self._own(*fds)

    def _own(self, memory_fd: int, wake_fd: int) -> None:
        self.memory_fd, self.wake_fd = memory_fd, wake_fd
        self._cleanup.callback(os.close, memory_fd)
        self._cleanup.callback(os.close, wake_fd)
