"""Messages on a byte stream: two 32-bit lengths, a JSON object, and raw bytes."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
from collections.abc import Callable
from typing import Any

from perseus.transport.loop import Loop

LARGEST_MESSAGE = 16 << 20
READ_BYTES = 1 << 18

_LENGTHS = struct.Struct("<II")

Header = dict[str, Any]  # its "kind" is a string


class BadMessageError(ConnectionError):
    """The stream cannot be read any further."""


def encode(header: Header, body: bytes = b"") -> bytes:
    text = json.dumps(header).encode()
    return _LENGTHS.pack(len(text), len(body)) + text + body


class Parser:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> tuple[Header, bytes] | None:
        """None until a whole message is there. An oversized one is refused at its first bytes."""
        if len(self._buffer) < _LENGTHS.size:
            return None
        text_length, body_length = _LENGTHS.unpack_from(self._buffer)
        if text_length + body_length > LARGEST_MESSAGE:
            raise BadMessageError(f"a message of {text_length + body_length} bytes is too large")
        middle = _LENGTHS.size + text_length
        if len(self._buffer) < middle + body_length:
            return None
        try:
            header = json.loads(self._buffer[_LENGTHS.size : middle])
        except (ValueError, RecursionError):
            raise BadMessageError("a message is not JSON") from None
        if not isinstance(header, dict) or not isinstance(header.get("kind"), str):
            raise BadMessageError("a message has no kind")
        body = bytes(self._buffer[middle : middle + body_length])
        del self._buffer[: middle + body_length]
        return header, body


class Link:
    """One end of a stream, on a loop. It owns its descriptors, and no call blocks."""

    def __init__(self, loop: Loop, read_fd: int, write_fd: int, preamble: bytes = b"") -> None:
        """Whatever comes before `preamble` is dropped, such as the chatter of a login script."""
        self.on_message: Callable[[Header, bytes], object] = lambda header, body: None
        self.on_close: Callable[[], object] = lambda: None
        self.is_open = True
        self._loop = loop
        self._read_fd, self._write_fd = read_fd, write_fd
        self._preamble, self._skipped = preamble, b""
        self._parser = Parser()
        self._unsent = bytearray()
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        loop.on_readable(read_fd, self._receive)
        loop.on_writable(write_fd, self._flush, lambda: self.backlog > 0)

    @classmethod
    def over(cls, loop: Loop, connection: socket.socket) -> Link:
        if connection.family != socket.AF_UNIX:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        fd = connection.detach()
        return cls(loop, fd, fd)

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    def send(self, header: Header, body: bytes = b"") -> None:
        if self.is_open:
            self._unsent += encode(header, body)

    def close(self) -> None:
        """Drops what is unsent. `on_close` is only for a link that the other end has closed."""
        if self.is_open:
            self.is_open = False
            self._unsent.clear()
            for fd in {self._read_fd, self._write_fd}:
                self._loop.forget(fd)
                os.close(fd)

    def _flush(self) -> None:
        try:
            del self._unsent[: os.write(self._write_fd, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # reading reports it, after what the other end said last

    def _receive(self) -> None:
        data = b""
        try:
            data = os.read(self._read_fd, READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            pass
        with contextlib.suppress(BadMessageError):
            self._parser.feed(self._after_preamble(data) if self._preamble else data)
            while self.is_open and (message := self._parser.next()):
                self.on_message(*message)
            if data:
                return
        if self.is_open:
            self.close()
            self.on_close()

    def _after_preamble(self, data: bytes) -> bytes:
        before, found, after = (self._skipped + data).partition(self._preamble)
        self._skipped = before[-len(self._preamble) :]
        if found:
            self._preamble = b""
        return after
