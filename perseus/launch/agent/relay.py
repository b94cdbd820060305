"""Carries the ranks' requests to the launcher's store, so that meeting needs no open port."""

from __future__ import annotations

import itertools
import os
import socket
from pathlib import Path

from perseus.rendezvous.kv_client import SECRET_FILE, socket_path
from perseus.transport.handshake import Door
from perseus.transport.loop import Loop
from perseus.transport.messages import Header, Link


class Relay:
    def __init__(self, loop: Loop, launcher: Link, directory: Path) -> None:
        self._loop = loop
        self._launcher = launcher
        self._callers: dict[int, Link] = {}
        self._numbers = itertools.count()
        secret = os.urandom(32)
        (directory / SECRET_FILE).write_bytes(secret)
        listener = socket.socket(socket.AF_UNIX)
        with socket_path(directory) as path:
            listener.bind(path)
        listener.listen(socket.SOMAXCONN)
        Door(loop, listener, secret, self._serve)

    def _serve(self, _: int, connection: socket.socket) -> None:
        number = next(self._numbers)
        link = self._callers[number] = Link.over(self._loop, connection)
        link.on_close = lambda: self._callers.pop(number)
        link.on_message = lambda request, body: self._launcher.send(
            {"kind": "request", "caller": number, "request": request}, body
        )

    def answer(self, message: Header, body: bytes) -> None:
        if message["caller"] in self._callers:
            self._callers[message["caller"]].send(message, body)
