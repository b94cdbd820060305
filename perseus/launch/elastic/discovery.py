"""Runs the discovery script again and again, and never waits for it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Mapping

from perseus import clock
from perseus.errors import LaunchError
from perseus.launch import bounds, hosts
from perseus.launch.agent import family
from perseus.launch.hosts import Host
from perseus.launch.outcome import End
from perseus.quoting import shorten
from perseus.transport.loop import Loop
from perseus.transport.messages import READ_BYTES

_PAUSE_SECONDS = 1.0
_POLL_SECONDS = 0.02
_SLOW_SECONDS = 5.0
_CANNOT_RUN = (126, 127)  # as a shell says it


class _Output:
    """A pipe that is read up to the limit. Closing it stops what the script has left writing."""

    def __init__(self, loop: Loop) -> None:
        self.data = b""
        self._loop = loop
        self._fd, self.their_fd = os.pipe()
        os.set_blocking(self._fd, False)
        loop.on_readable(self._fd, self._read)

    @property
    def floods(self) -> bool:
        return len(self.data) > bounds.LARGEST_HOST_LIST

    def _read(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while not self.floods and (piece := os.read(self._fd, READ_BYTES)):
                self.data += piece
            self._loop.forget(self._fd)

    def close(self) -> None:
        self._read()
        self._loop.forget(self._fd)
        os.close(self._fd)


class _Run:
    def __init__(self, loop: Loop, script: str, environment: Mapping[str, str]) -> None:
        self.stopwatch = clock.Stopwatch()
        self._outputs = [_Output(loop), _Output(loop)]
        # As for horovodrun it is a shell's command, but a file's name may hold anything.
        words = ['exec "$0"', os.path.abspath(script)] if os.path.isfile(script) else [script]
        try:
            self.process = subprocess.Popen(
                ["/bin/sh", "-c", *words],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=self._outputs[0].their_fd,
                stderr=self._outputs[1].their_fd,
                start_new_session=True,
                preexec_fn=family.die_with_parent,
            )
        finally:
            for output in self._outputs:
                os.close(output.their_fd)

    @property
    def floods(self) -> bool:
        return any(output.floods for output in self._outputs)

    def end(self) -> list[bytes]:
        """Returns what it has printed, and its complaints."""
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        for output in self._outputs:
            output.close()
        return [output.data for output in self._outputs]


class Discovery:
    def __init__(
        self,
        loop: Loop,
        script: str,
        slots: int,
        seconds: float,
        environment: Mapping[str, str],
        on_hosts: Callable[[list[Host]], None],
        warn: Callable[[str], None],
    ) -> None:
        self.error: LaunchError | None = None
        self._loop, self._script, self._slots, self._seconds = loop, script, slots, seconds
        self._environment, self._on_hosts, self._warn = environment, on_hosts, warn
        self._run: _Run | None = None
        self._has_answered = self._is_closed = False
        self._complaints: set[str] = set()  # since it last answered
        self._start()

    def close(self) -> None:
        self._is_closed = True
        if self._run:
            self._run.end()
            self._run = None

    def _start(self) -> None:
        if not self._is_closed:
            self._run = _Run(self._loop, self._script, self._environment)
            self._loop.after(_POLL_SECONDS, self._look)

    def _look(self) -> None:
        run = self._run
        if run is None:
            return
        code, seconds = run.process.poll(), run.stopwatch.read()
        if code is None and seconds >= min(_SLOW_SECONDS, self._seconds):
            self._complain("is slow to answer, or hangs")
        if code is None and seconds < self._seconds and not run.floods:
            return self._loop.after(_POLL_SECONDS, self._look)
        self._run = None
        printed, complaints = run.end()
        self._loop.after(_PAUSE_SECONDS, self._start)
        if run.floods:
            how = f"prints without end, or over {bounds.LARGEST_HOST_LIST >> 10} KiB"
            if self._has_answered:
                self._complain(how)
            else:
                self.error = LaunchError(f"the discovery script {how}")
        elif code == 0:
            self._read(printed)
        elif code is not None:
            words = shorten(complaints.decode(errors="replace").strip().rpartition("\n")[2], 200)
            how = str(End(code)) + (f": {words}" if words else "")
            if code in _CANNOT_RUN and not self._has_answered:
                self.error = LaunchError(f"cannot run the discovery script: it {how}", code)
            else:
                self._complain(how)

    def _read(self, printed: bytes) -> None:
        try:
            found = hosts.from_discovery(printed, self._slots)
        except ValueError as error:
            return self._complain(f"printed no list of hosts ({error})")
        self._has_answered = True
        self._complaints.clear()
        self._on_hosts(found)

    def _complain(self, how: str) -> None:
        if how not in self._complaints and len(self._complaints) < 10:
            self._complaints.add(how)
            kept = "the last good list stands" if self._has_answered else "trying again"
            self._warn(f"warning: the discovery script {how}; {kept}")
