"""What perseusrun runs on each host, or as each of mpirun's ranks. It starts and ends the ranks."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping
from pathlib import Path

from perseus import settings

# On a pipe, the agent says this first.
PREAMBLE = b"\0perseus agent\0"
# After a signal, ranks get this long to act on it before they are killed.
STOP_SECONDS = 10.0
# Or this long, if SIGTERM has them train on to a commit and write it.
_SAVING_SECONDS = 300.0

_ROOT = str(Path(__file__).absolute().parents[3])
# The current folder may hold anything, and a login shell lacks the launcher's PYTHONPATH.
_BOOT = "import sys; del sys.path[0]; sys.path.append(sys.argv.pop(1)); import {} as m; m.main()"


def python_command(python: str, module: str, *arguments: str) -> list[str]:
    """Runs the `main` of one of Perseus's modules."""
    return [python, "-c", _BOOT.format(module), _ROOT, *arguments]


def seconds_to_stop(number: int, environment: Mapping[str, str]) -> float:
    """After a signal from outside."""
    saves = number == signal.SIGTERM and settings.is_set(environment, "checkpoint_dir")
    return _SAVING_SECONDS if saves else STOP_SECONDS


def current_folder() -> str:
    """It may have been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return os.environ.get("PWD", "/")
