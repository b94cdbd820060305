"""Runs the ranks of a job on this host, and leaves none of them behind."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from perseus.settings import RENDEZVOUS_VARIABLE

# After a rank fails, the others get this long to report the error themselves.
_REPORT_SECONDS = 3.0
# And after a signal, this long to act on it before they are killed.
_STOP_SECONDS = 10.0
_POLL_SECONDS = 0.02
_FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _environment(rank: int, size: int, directory: Path) -> dict[str, str]:
    # Left by an outer torchrun, this would make the ranks look for it instead.
    environment = {name: text for name, text in os.environ.items() if name != "TORCHELASTIC_RUN_ID"}
    if not environment.get("OMP_NUM_THREADS", "").strip():
        environment["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // size))
    environment.setdefault("PYTHONUNBUFFERED", "1")
    place = {"RANK": rank, "SIZE": size, "LOCAL_RANK": rank, "LOCAL_SIZE": size}
    for name, value in {**place, "CROSS_RANK": 0, "CROSS_SIZE": 1}.items():
        environment[f"HOROVOD_{name}"] = str(value)
    environment[RENDEZVOUS_VARIABLE] = str(directory)
    return environment


class _Ranks:
    """Each rank leads a process group, so that a signal reaches the children of a script too."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._processes: list[subprocess.Popen[bytes]] = []
        self._running: set[int] = set()
        self.exit_code = 0

    def start(self, command: Sequence[str], size: int) -> None:
        for rank in range(size):
            process = subprocess.Popen(
                command,
                env=_environment(rank, size, self._directory),
                stdin=None if rank == 0 else subprocess.DEVNULL,
                start_new_session=True,
            )
            self._processes.append(process)
            self._running.add(rank)

    def any_running(self) -> bool:
        for rank in sorted(self._running):
            # Left unreaped, so that its group's id cannot be reused before the last signal.
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            ended = os.waitid(os.P_PID, self._processes[rank].pid, flags)
            if ended is not None:
                self._running.remove(rank)
                (self._directory / f"exited.{rank}").touch()
                self._note_exit(rank, ended.si_status, ended.si_code == os.CLD_EXITED)
        return bool(self._running)

    def _note_exit(self, rank: int, status: int, exited: bool) -> None:
        if status and not self.exit_code:
            self.exit_code = status if exited else 128 + status
            how = f"exited with code {status}" if exited else f"was killed by signal {status}"
            print(f"perseusrun: rank {rank} {how}", file=sys.stderr, flush=True)

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.any_running() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)

    def signal(self, number: int) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        for process in self._processes:
            process.wait()


def run(command: Sequence[str], size: int) -> int:
    """Returns 0, the code of the first rank that failed, or 128 plus the signal that ended it."""
    received: list[int] = []
    for number in _FORWARDED_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: received.append(number))
    with tempfile.TemporaryDirectory(prefix="perseus-") as directory:
        ranks = _Ranks(Path(directory))
        try:
            ranks.start(command, size)
            while ranks.any_running() and not ranks.exit_code and not received:
                time.sleep(_POLL_SECONDS)
            if received:
                ranks.exit_code = ranks.exit_code or 128 + received[0]
            else:
                ranks.wait(_REPORT_SECONDS)
            ranks.signal(received[0] if received else signal.SIGTERM)
            ranks.wait(_STOP_SECONDS)
        finally:
            ranks.kill()
    return ranks.exit_code
