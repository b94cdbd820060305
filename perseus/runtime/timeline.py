"""The file of the timeline. As in Horovod, rank 0 alone writes one."""

from __future__ import annotations

import os
import socket

from perseus import _core
from perseus.errors import SettingsError
from perseus.settings import Settings


def path_from(settings: Settings, rank: int) -> str | None:
    """Where HOROVOD_TIMELINE has this rank write from the start. Raises if it cannot."""
    if rank != 0 or settings.timeline in ("", "DYNAMIC"):
        return None
    try:
        open(settings.timeline, "ab").close()
    except OSError as error:
        raise SettingsError(
            f"HOROVOD_TIMELINE is {settings.timeline!r}, which cannot be written: {error.strerror}"
        ) from None
    return settings.timeline


class Timeline:
    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._path: str | None = None

    def start(self, path: str | os.PathLike[str], marks_cycles: bool) -> None:
        if self._path == os.path.abspath(path):
            return
        with open(path, "wb") as file:
            self.stop()
            self._engine.start_timeline(
                file.fileno(), f"rank 0 on {socket.gethostname()}", marks_cycles
            )
        self._path = os.path.abspath(path)

    def stop(self) -> None:
        self._engine.stop_timeline()
        self._path = None
