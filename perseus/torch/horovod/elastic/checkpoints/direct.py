"""Writes past the page cache, whose new pages would take more processor time than all the rest."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os

import numpy as np

_BUFFER_BYTES = 4 << 20


class DirectOutput:
    """O_DIRECT takes only whole, aligned blocks, and not every file system has it."""

    def __init__(self, fd: int) -> None:
        self._fd, self._flags = fd, fcntl.fcntl(fd, fcntl.F_GETFL)
        self._buffer = np.frombuffer(mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE), np.uint8)
        self._filled = 0
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETFL, self._flags | os.O_DIRECT)

    def write(self, data: bytes | memoryview) -> None:
        rest = np.frombuffer(data, np.uint8)  # NumPy copies without the GIL
        while len(rest):
            part, rest = np.split(rest, [_BUFFER_BYTES - self._filled])
            self._buffer[self._filled : self._filled + len(part)] = part
            self._filled += len(part)
            if self._filled == _BUFFER_BYTES:
                self._drain()

    def finish(self) -> None:
        self._use_the_cache()
        self._drain()
        os.fsync(self._fd)

    def _use_the_cache(self) -> None:
        fcntl.fcntl(self._fd, fcntl.F_SETFL, self._flags)

    def _drain(self) -> None:
        rest, self._filled = self._buffer.data[: self._filled], 0
        while rest:
            try:
                written = os.write(self._fd, rest)
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise
                self._use_the_cache()
                written = os.write(self._fd, rest)
            rest = rest[written:]
