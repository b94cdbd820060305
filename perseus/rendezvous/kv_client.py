"""A rank's connection to the key-value store."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from perseus import clock
from perseus.errors import StartError
from perseus.failure import Failure, FailureKind
from perseus.transport import handshake
from perseus.transport.messages import READ_BYTES, Header, Parser, encode

# In an agent's directory, which only its user can enter.
SECRET_FILE = "secret"
_SOCKET_FILE = "socket"


@contextlib.contextmanager
def socket_path(directory: Path) -> Iterator[str]:
    """A path that fits a socket's 108 bytes, however long TMPDIR is."""
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{fd}/{_SOCKET_FILE}"
    finally:
        os.close(fd)


class Client:
    def __init__(self, connection: socket.socket, keeper: str) -> None:
        self.exited: dict[int, str] = {}  # the host of each such rank, as of the last answer
        self._connection = connection
        self._keeper = keeper
        self._parser = Parser()
        self._requests = 0
        self._lock = threading.Lock()

    @classmethod
    def of_agent(cls, directory: Path, seconds: float = handshake.TIMEOUT_SECONDS) -> Client:
        try:
            with contextlib.ExitStack() as on_failure:
                connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                connection.settimeout(seconds)
                with socket_path(directory) as path:
                    connection.connect(path)
                handshake.greet(connection, (directory / SECRET_FILE).read_bytes(), 0)
                on_failure.pop_all()
        except OSError as error:
            raise StartError(f"cannot reach perseusrun through {directory}: {error}") from error
        return cls(connection, "perseusrun")

    def close(self) -> None:
        self._connection.close()

    def interrupt(self) -> None:
        """From another thread: makes every request fail."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def ask(self, request: Header, body: bytes, seconds: float) -> tuple[Header, bytes]:
        """Raises TimeoutError, or StartError if the key-value store is gone."""
        with self._lock:
            self._requests += 1
            try:
                self._connection.settimeout(seconds)
                self._connection.sendall(encode({**request, "id": self._requests}, body))
                return self._await_answer(seconds)
            except socket.timeout:
                raise TimeoutError(f"timed out waiting for {self._keeper}") from None
            except OSError as error:
                raise StartError(f"lost contact with {self._keeper}: {error}") from error

    def _await_answer(self, seconds: float) -> tuple[Header, bytes]:
        for step in clock.steps(seconds):
            self._connection.settimeout(max(step, 0.001))
            with contextlib.suppress(socket.timeout):
                data = self._connection.recv(READ_BYTES)
                if not data:
                    raise ConnectionError("it closed the connection")
                self._parser.feed(data)
            while message := self._parser.next():
                if message[0].get("id") == self._requests:  # others were given up on
                    return message
        raise socket.timeout


class Scope:
    """A copy of one of the key-value store's scopes, which grows as it is read."""

    def __init__(self, client: Client, name: str, writers: Collection[int] = ()) -> None:
        """`writers` are the launched ranks whose exit makes waiting pointless."""
        self.entries: dict[str, bytes] = {}
        self._client = client
        self._name = name
        self._writers = writers
        self._read = 0

    def append(self, key: str, value: bytes, seconds: float = handshake.TIMEOUT_SECONDS) -> int:
        """Returns how many entries the scope then has."""
        request = {"kind": "append", "scope": self._name, "key": key}
        return int(self._client.ask(request, value, seconds)[0]["count"])

    def wait(self, until: Callable[[], bool], seconds: float, count: int = 0) -> None:
        """`count` is a hint: the condition needs so many entries. News renews `seconds`."""
        while not until():
            gone = [rank for rank in self._client.exited if rank in self._writers]
            wanted = 0 if gone else max(count, self._read + 1)
            has_all = self.read(wanted, seconds)
            if gone and has_all and not until():
                host = self._client.exited[gone[0]]
                where = f", on host {host}" if host else ""
                text = f"rank {gone[0]} exited before the job had started{where}"
                raise StartError(text, Failure(FailureKind.LOST, gone[0], host, text))

    def read(self, until: int, seconds: float) -> bool:
        """Returns whether the copy is up to date."""
        request = {"kind": "read", "scope": self._name, "start": self._read, "until": until}
        request["exits_known"] = len(self._client.exited)
        answer, body = self._client.ask(request, b"", seconds)
        at = 0
        for key, size in answer["sizes"]:
            self.entries[key] = body[at : at + size]
            at += size
        self._read += len(answer["sizes"])
        self._client.exited = dict(answer["exited"])
        return bool(self._read == answer["count"])
