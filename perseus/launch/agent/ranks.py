"""The ranks' processes, with their input and output."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import struct
import subprocess
import termios
import tty
from collections.abc import Mapping, Sequence
from typing import Any

from perseus.launch.agent import family
from perseus.transport.loop import Loop
from perseus.transport.messages import READ_BYTES, Link

# Beyond this, ranks wait for their output to be taken.
_LARGEST_BACKLOG = 1 << 20
# A child of the rank may go on writing for ever.
_MOST_READS_AT_EXIT = 32


def _open_output(terminal: Sequence[int] | None) -> tuple[int, int]:
    """If the user's stream is a terminal then so is the rank's, which progress bars go by."""
    if terminal:
        with contextlib.suppress(OSError):
            ours, theirs = os.openpty()
            tty.setraw(theirs)
            columns, lines = terminal
            fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))
            return ours, theirs
    return os.pipe()


def _spawn(
    command: Sequence[str], environment: Mapping[str, str], fds: Sequence[int]
) -> subprocess.Popen[Any]:
    start = functools.partial(
        subprocess.Popen,
        env=environment,
        stdin=fds[0],
        stdout=fds[1],
        stderr=fds[2],
        close_fds=False,  # MPICH hands a socket down
        start_new_session=True,
        preexec_fn=family.die_with_parent,
    )
    try:
        return start(command)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    return start(["/bin/sh", "-c", 'exec "$@"', "sh", *command])  # a script with no "#!"


class Ranks:
    def __init__(self, loop: Loop, link: Link) -> None:
        self.running: dict[int, int] = {}  # by process id, the rank
        self._loop = loop
        self._link = link
        self._processes: list[subprocess.Popen[Any]] = []  # a dropped one would be reaped
        self._outputs: dict[int, tuple[int, str]] = {}  # by descriptor, the rank and the stream
        self._input_fd = -1
        self._unwritten = b""

    def start(
        self,
        rank: int,
        command: Sequence[str],
        environment: Mapping[str, str],
        input_fd: int,
        terminals: Mapping[str, Sequence[int]],
    ) -> None:
        with contextlib.ExitStack() as cleanup:
            fds = [input_fd]
            for stream in ("stdout", "stderr"):
                ours, theirs = _open_output(terminals.get(stream))
                cleanup.callback(os.close, theirs)
                fds.append(theirs)
                os.set_blocking(ours, False)
                self._outputs[ours] = rank, stream
                self._loop.on_readable(ours, functools.partial(self._relay, ours), self._has_room)
            self._processes.append(_spawn(command, environment, fds))
        self.running[self._processes[-1].pid] = rank

    def _has_room(self) -> bool:
        return self._link.backlog < _LARGEST_BACKLOG

    def _relay(self, fd: int) -> bool:
        """Returns whether there was anything."""
        try:
            data = os.read(fd, READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # how a terminal ends
            data = b""
        rank, stream = self._outputs[fd]
        if data:
            self._link.send({"kind": "output", "rank": rank, "stream": stream}, data)
        else:
            self._loop.forget(fd)
            del self._outputs[fd]
            os.close(fd)
        return bool(data)

    def drain(self, rank: int | None = None) -> None:
        for fd, (writer, _) in list(self._outputs.items()):
            for _ in range(_MOST_READS_AT_EXIT if rank in (None, writer) else 0):
                if not self._relay(fd):
                    break

    def open_input(self) -> int:
        """Returns the rank's end of a pipe, for which the launcher's input is fetched piecemeal."""
        theirs, self._input_fd = os.pipe()
        os.set_blocking(self._input_fd, False)
        self._loop.on_writable(self._input_fd, self._write_input, lambda: bool(self._unwritten))
        self._link.send({"kind": "wants input"})
        return theirs

    def take_input(self, data: bytes) -> None:
        self._unwritten = data
        if not data:
            self._loop.forget(self._input_fd)
            os.close(self._input_fd)

    def _write_input(self) -> None:
        try:
            self._unwritten = self._unwritten[os.write(self._input_fd, self._unwritten) :]
        except BlockingIOError:
            return
        except OSError:
            return self.take_input(b"")
        if not self._unwritten:
            self._link.send({"kind": "wants input"})
