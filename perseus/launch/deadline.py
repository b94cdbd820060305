"""Runs a command that may hang, and leaves nothing of it behind."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence

_STOP_SECONDS = 5.0


@dataclasses.dataclass(frozen=True)
class Result:
    failure: str  # empty after exit code 0
    output: str = ""


def run(command: Sequence[str], seconds: float, environment: Mapping[str, str]) -> Result:
    # A pipe would stay open for as long as any grandchild lives.
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            return Result(f"cannot run {command[0]}: {error.strerror}")
        try:
            code = process.wait(seconds)
            failure = f"exit code {code}" if code > 0 else f"signal {-code}" if code else ""
        except subprocess.TimeoutExpired:
            failure = f"no end after {seconds:g} s"
        finally:
            _stop(process)
        log.seek(0)
        return Result(failure, log.read())


def _stop(process: subprocess.Popen[bytes]) -> None:
    """A launcher is asked first, as its ranks may be in process groups of their own."""
    if process.poll() is not None:
        return
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(_STOP_SECONDS)
