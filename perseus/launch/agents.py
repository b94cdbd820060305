"""The launcher's side of its agents, and of the programs that start them."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from perseus.errors import LaunchError
from perseus.launch.console import Console
from perseus.launch.plan import LaunchPlan
from perseus.transport.loop import Loop
from perseus.transport.messages import READ_BYTES, Header, Link
from perseus.transport.placement import host_label

_WORDS_KEPT = 2000
_EXIT_SECONDS = 3.0


@dataclasses.dataclass(eq=False)
class AgentHandle:
    """An agent."""

    link: Link
    ranks: Sequence[int]
    given_name: str | None = None
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)  # that it lacks
    last_words: Callable[[], str] = str
    hello: Header = dataclasses.field(default_factory=dict)
    is_stopped: bool = False
    has_answered: bool = False  # lately, and since it was stopped
    is_done: bool = False  # nothing that it has started is left
    is_abandoned: bool = False
    is_retiring: bool = False  # it is about to be stopped, while the job goes on

    @property
    def name(self) -> str:
        return self.given_name or str(self.hello.get("name", "unknown"))

    @property
    def label(self) -> str:
        return host_label(self.hello.get("name", self.name), self.given_name)


class Starter(abc.ABC):
    """Brings up an agent for every rank."""

    def __init__(
        self, plan: LaunchPlan, loop: Loop, console: Console, cleanup: contextlib.ExitStack
    ) -> None:
        self.is_hushed = False  # the job is being stopped, so complaints about that are noise
        self._plan = plan
        self._loop = loop
        self._console = console
        self._cleanup = cleanup

    @abc.abstractmethod
    def start(self, on_agent: Callable[[AgentHandle], None]) -> None: ...

    @abc.abstractmethod
    def absent(self) -> str:
        """Who has not come up, in words."""

    def failure(self) -> LaunchError | None:
        """One that no agent shows."""
        return None


def _open_fifo(path: Path) -> tuple[int, int]:
    try:
        os.mkfifo(path, 0o600)
    except OSError as error:
        raise LaunchError(f"cannot make the pipe {path}: {error.strerror}; set TMPDIR") from None
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK), os.open(path, os.O_WRONLY)


class Child:
    """A helper of the launcher, in a session of its own, where Ctrl-C does not reach it."""

    def __init__(
        self,
        loop: Loop,
        command: Sequence[str],
        environment: Mapping[str, str],
        pipes: tuple[int, int] | None = None,
        pass_fds: Sequence[int] = (),
        fifo: Path | None = None,
    ) -> None:
        """`pipes` are its input and output. What else it prints goes to `on_words`.

        So does what its own children write to `fifo`, which is made here.
        """
        self.on_words: Callable[[bytes], object] = lambda data: None
        self._loop = loop
        self._words = b""
        self._fd, theirs = _open_fifo(fifo) if fifo else os.pipe()
        try:
            stdin, stdout = pipes or (subprocess.DEVNULL, theirs)
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=stdin,
                stdout=stdout,
                stderr=theirs,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        except OSError as error:
            os.close(self._fd)
            raise LaunchError(f"cannot run {command[0]}: {error.strerror}") from None
        finally:
            for fd in (theirs, *(pipes or ()), *pass_fds):
                os.close(fd)
        os.set_blocking(self._fd, False)
        loop.on_readable(self._fd, self._listen)

    def _listen(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._fd, READ_BYTES)
            self._words = (self._words + data)[-_WORDS_KEPT:]
            self.on_words(data)
            if not data:
                self._loop.forget(self._fd)

    def last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self._listen()
        return self._words.decode(errors="replace").replace("\r", "").strip()

    def close(self, is_leaving: bool = True) -> None:
        """One that is leaving by itself gets the time to."""
        for number in (0, signal.SIGTERM, signal.SIGKILL)[not is_leaving :]:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                if self.process.poll() is None:
                    os.killpg(self.process.pid, number)
                    self.process.wait(_EXIT_SECONDS)
        self._loop.forget(self._fd)
        os.close(self._fd)
