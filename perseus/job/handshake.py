"""Both ends of a new control link prove that they hold the job's secret, without sending it.

The listener sends a nonce. The caller answers with its rank, a nonce of its own and a proof over
all three, and the listener ends with its own proof.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import selectors
import socket
import time
from collections.abc import Iterable

from perseus.errors import StartError

TIMEOUT_SECONDS = 60.0

_NONCE_BYTES = 16
_RANK_BYTES = 4
_PROOF_BYTES = 32
_HELLO_BYTES = _RANK_BYTES + _NONCE_BYTES + _PROOF_BYTES
_MOST_STRANGERS = 128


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


def admit(
    listener: socket.socket, secret: bytes, ranks: Iterable[int], cleanup: contextlib.ExitStack
) -> dict[int, socket.socket]:
    """Accepts a link from each of `ranks`. Strangers are dropped, and cannot hold the others up."""
    missing = set(ranks)
    links: dict[int, socket.socket] = {}
    transcripts: dict[socket.socket, bytes] = {}
    deadline = time.monotonic() + TIMEOUT_SECONDS
    listener.setblocking(False)

    def forget(connection: socket.socket) -> None:
        selector.unregister(connection)
        del transcripts[connection]

    def welcome() -> None:
        connection, _ = listener.accept()
        transcripts[cleanup.enter_context(connection)] = os.urandom(_NONCE_BYTES)
        selector.register(connection, selectors.EVENT_READ)
        if len(transcripts) > len(missing) + _MOST_STRANGERS:
            oldest = next(iter(transcripts))
            forget(oldest)
            oldest.close()
        connection.sendall(transcripts[connection])

    def hear(connection: socket.socket) -> None:
        wanted = _NONCE_BYTES + _HELLO_BYTES - len(transcripts[connection])
        try:
            more = connection.recv(wanted)
        except OSError:
            more = b""
        transcript = transcripts[connection] = transcripts[connection] + more
        if 0 < len(more) < wanted:
            return
        forget(connection)
        signed, proof = transcript[:-_PROOF_BYTES], transcript[-_PROOF_BYTES:]
        rank = int.from_bytes(signed[_NONCE_BYTES : _NONCE_BYTES + _RANK_BYTES], "little")
        if (
            more
            and rank in missing
            and hmac.compare_digest(proof, _proof(secret, b"caller", signed))
        ):
            connection.sendall(_proof(secret, b"listener", signed))
            missing.remove(rank)
            links[rank] = connection
        else:
            connection.close()

    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while missing:
            if time.monotonic() > deadline:
                raise StartError(f"timed out waiting for ranks {sorted(missing)} to connect")
            for key, _ in selector.select(deadline - time.monotonic()):
                with contextlib.suppress(ConnectionError, BlockingIOError):
                    if key.fileobj is listener:
                        welcome()
                    elif isinstance(key.fileobj, socket.socket) and key.fileobj in transcripts:
                        hear(key.fileobj)
    return links
