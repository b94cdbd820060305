"""A process's descendants, those that have left its process group or lost their parent too."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import os
import signal
import time
from collections.abc import Callable, Iterable

from perseus.transport.resources import process_status

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A process that is stuck in the kernel, say on a dead file server, outlasts SIGKILL.
_LONGEST_DEATH_SECONDS = 5.0

_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)


def _state_and_parent(pid: int) -> tuple[bytes, int]:
    with contextlib.suppress(OSError, IndexError):
        status = process_status(pid)
        return status[0], int(status[1])
    return b"Z", 0


def is_alive(pid: int) -> bool:
    return _state_and_parent(pid)[0] != b"Z"


def children() -> dict[int, list[int]]:
    """Of every process on the machine."""
    found = collections.defaultdict(list)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        found[_state_and_parent(pid)[1]].append(pid)
    return found


def descendants() -> list[int]:
    table = children()
    found = table.pop(os.getpid(), [])
    for pid in found:
        found += table.pop(pid, ())
    return found


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def signal_all(number: int) -> None:
    pids = descendants()
    send(pids, number)
    send(pids, signal.SIGCONT)  # or a stopped process would not hear it


def reap(on_exit: Callable[[int, int], None] = lambda pid, code: None) -> bool:
    """Returns whether any child is left. A signal is passed as a negative code."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            on_exit(ended[0], os.waitstatus_to_exitcode(ended[1]))
    except ChildProcessError:
        return False
    return True


def kill_all(on_exit: Callable[[int, int], None] = lambda pid, code: None) -> None:
    deadline = time.monotonic() + _LONGEST_DEATH_SECONDS
    while reap(on_exit) and time.monotonic() < deadline:
        signal_all(signal.SIGKILL)
        time.sleep(0.005)
