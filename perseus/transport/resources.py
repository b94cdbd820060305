"""What the system lets this process have: descriptors, memory and processor time."""

from __future__ import annotations

import contextlib
import errno
import math
import mmap
import os
import resource
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")
# The folder of each version's hierarchy, and its files with the quota and the period.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
_BYTES_BESIDE_STACK = 8 << 20  # also enough for the stack itself, if `ulimit -s` is unlimited
_DESCRIPTORS = "file descriptors"
_SHORTAGES = {
    os.strerror(errno.EMFILE): _DESCRIPTORS,  # ENFILE's text begins alike
    os.strerror(errno.ENOMEM): "memory",
    **dict.fromkeys((os.strerror(errno.EAGAIN), "can't start new thread"), "memory or threads"),
}


def process_status(process: int | str) -> list[bytes]:
    """The fields of its `stat` file after the command's name, which may hold any character."""
    return Path("/proc", str(process), "stat").read_bytes().rpartition(b")")[2].split()


def require_descriptors(count: int) -> None:
    """Before a step that would else fail halfway, with other ranks waiting in it."""
    with contextlib.ExitStack() as cleanup:
        for opened in range(count):
            try:
                cleanup.callback(os.close, os.open(os.devnull, os.O_RDONLY))
            except OSError as error:
                text = f"{error.strerror}: it needs {count} more, and has room for {opened}"
                raise OSError(error.errno, text) from None


def allow_more_descriptors(count: int) -> None:
    """Raises the soft limit by that many, as far as the hard one lets it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft + count, hard), hard))


def start_thread(name: str, function: Callable[[], object]) -> threading.Thread:
    """A daemon. Python would wait for ever for a thread that runs out of memory as it starts."""
    stack = max(resource.getrlimit(resource.RLIMIT_STACK)[0], 0)
    mmap.mmap(-1, stack + _BYTES_BESIDE_STACK, flags=mmap.MAP_PRIVATE).close()
    thread = threading.Thread(target=function, name=name, daemon=True)
    thread.start()
    return thread


def _shortage(error: BaseException) -> str | None:
    """Gloo's exceptions and the core's have no errno, but quote the C library's text for it."""
    if isinstance(error, MemoryError):
        return "memory"
    if isinstance(error, BlockingIOError):  # EAGAIN of a socket, not of a thread
        return None
    return next((what for words, what in _SHORTAGES.items() if words in str(error)), None)


def is_shortage(error: BaseException) -> bool:
    """Trying again, or another address, does not help."""
    return _shortage(error) is not None


def explain(error: BaseException) -> str:
    """The error's text, after what has run out if it is a shortage."""
    what = _shortage(error)
    if what is None:
        return str(error)
    if what == _DESCRIPTORS:
        what += f", with `ulimit -n` at {resource.getrlimit(resource.RLIMIT_NOFILE)[0]}"
    return f"out of {what} ({getattr(error, 'strerror', None) or str(error) or 'MemoryError'})"


def cpu_quota() -> tuple[int, float]:
    """The control group that limits this process most, and its quota in cores."""
    return min(_quotas(), key=lambda each: each[1], default=(0, math.inf))


def _quotas() -> Iterator[tuple[int, float]]:
    memberships = []
    with contextlib.suppress(OSError):
        memberships = os.fsdecode(_MEMBERSHIPS.read_bytes()).splitlines()
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        for name in _QUOTA_FILES.keys() & controllers.split(","):
            # In a container only the top exists, and is the container's own group.
            own = Path(path.lstrip("/"))
            for group in (_CGROUPS / name / each for each in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):
                    texts = ((group / file).read_text() for file in _QUOTA_FILES[name])
                    quota, period = map(int, " ".join(texts).split())
                    if quota > 0:
                        yield group.stat().st_ino, quota / period


def own_cores() -> dict[str, object]:
    """For `cores_among`, and fit for JSON."""
    return {"cores": sorted(os.sched_getaffinity(0)), "quota": cpu_quota()}


def cores_among(processes: Iterable[Mapping[str, Any]]) -> float:
    """How many cores' worth of time processes of one machine have, by their `own_cores()`.

    mpirun may have bound each to a core of its own, and each may have its own container.
    """
    cores: set[int] = set()
    quotas: dict[int, float] = {}
    for each in processes:
        cores.update(each["cores"])
        quotas.update([each["quota"]])
    return min(len(cores), sum(quotas.values()))
