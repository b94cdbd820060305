"""Both ends of a new connection prove that they hold the job's secret, without sending it.

The listener sends a nonce. The caller answers with its rank, a nonce of its own and a proof over
all three, and the listener ends with its own proof.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
import time
from collections.abc import Callable, Iterable

from perseus.transport.loop import Loop
from perseus.transport.placement import list_ranks

TIMEOUT_SECONDS = 60.0

_NONCE_BYTES = 16
_RANK_BYTES = 4
_PROOF_BYTES = 32
_HELLO_BYTES = _RANK_BYTES + _NONCE_BYTES + _PROOF_BYTES
_MOST_STRANGERS = 128
_PAUSE_WITHOUT_DESCRIPTORS = 0.05


def _proof(secret: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret, role + transcript, "sha256")


def _receive(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        more = connection.recv(count - len(data))
        if not more:
            raise ConnectionError("the other end closed the connection")
        data += more
    return data


def greet(connection: socket.socket, secret: bytes, rank: int) -> None:
    """The caller's side. Raises OSError unless the listener belongs to this job."""
    challenge = _receive(connection, _NONCE_BYTES)
    claim = rank.to_bytes(_RANK_BYTES, "little") + os.urandom(_NONCE_BYTES)
    connection.sendall(claim + _proof(secret, b"caller", challenge + claim))
    expected = _proof(secret, b"listener", challenge + claim)
    if not hmac.compare_digest(_receive(connection, _PROOF_BYTES), expected):
        raise ConnectionError("what listens there is not part of this job")


class Door:
    """The listener's side. Strangers are dropped, and cannot hold the others up."""

    def __init__(
        self,
        loop: Loop,
        listener: socket.socket,
        secret: bytes,
        on_caller: Callable[[int, socket.socket], None],
        ranks: Iterable[int] | None = None,
    ) -> None:
        """Given `ranks`, it admits each of them once. Otherwise, whoever has the secret."""
        self.missing = set(ranks or ())
        self._is_for_all = ranks is None
        self._loop = loop
        self._listener = listener
        self._secret = secret
        self._on_caller = on_caller
        self._transcripts: dict[socket.socket, bytes] = {}
        listener.setblocking(False)
        loop.on_readable(listener.fileno(), self._welcome)

    def close(self) -> None:
        self._loop.forget(self._listener.fileno())
        self._listener.close()
        for connection in list(self._transcripts):
            self._forget(connection).close()

    def _forget(self, connection: socket.socket) -> socket.socket:
        self._loop.forget(connection.fileno())
        del self._transcripts[connection]
        return connection

    def _drop_oldest(self) -> None:
        if self._transcripts:
            self._forget(next(iter(self._transcripts))).close()

    def _welcome(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            self._drop_oldest()
            time.sleep(_PAUSE_WITHOUT_DESCRIPTORS)
            return
        if len(self._transcripts) >= len(self.missing) + _MOST_STRANGERS:
            self._drop_oldest()
        self._transcripts[connection] = os.urandom(_NONCE_BYTES)
        self._loop.on_readable(connection.fileno(), lambda: self._hear(connection))
        with contextlib.suppress(OSError):
            connection.sendall(self._transcripts[connection])

    def _hear(self, connection: socket.socket) -> None:
        wanted = _NONCE_BYTES + _HELLO_BYTES - len(self._transcripts[connection])
        try:
            more = connection.recv(wanted)
        except OSError:
            more = b""
        transcript = self._transcripts[connection] = self._transcripts[connection] + more
        if 0 < len(more) < wanted:
            return
        self._forget(connection)
        signed, proof = transcript[:-_PROOF_BYTES], transcript[-_PROOF_BYTES:]
        rank = int.from_bytes(signed[_NONCE_BYTES : _NONCE_BYTES + _RANK_BYTES], "little")
        is_proved = more and hmac.compare_digest(proof, _proof(self._secret, b"caller", signed))
        if not is_proved or not (self._is_for_all or rank in self.missing):
            return connection.close()
        try:
            connection.sendall(_proof(self._secret, b"listener", signed))
        except OSError:
            return connection.close()
        self.missing.discard(rank)
        self._on_caller(rank, connection)


def admit(
    listener: socket.socket, secret: bytes, ranks: Iterable[int], cleanup: contextlib.ExitStack
) -> dict[int, socket.socket]:
    """Accepts a link from each of `ranks`, and closes the listener."""
    links: dict[int, socket.socket] = {}

    def keep(rank: int, connection: socket.socket) -> None:
        links[rank] = cleanup.enter_context(connection)

    loop = Loop()
    with contextlib.closing(Door(loop, listener, secret, keep, ranks)) as door:
        if not loop.run(lambda: not door.missing, TIMEOUT_SECONDS):
            raise TimeoutError(f"timed out waiting for {list_ranks(door.missing)} to connect")
    return links
