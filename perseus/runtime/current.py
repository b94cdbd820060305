"""The one job that this process belongs to."""

from __future__ import annotations

import atexit
import os
import threading
from typing import Any

from perseus import strategy
from perseus.runtime import elastic, startup
from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job

_job: Job | None = None
_lock = threading.RLock()


def init(among: Any = None) -> None:
    with _lock:
        if _job is None:
            worker = elastic.worker()
            if worker and among is not None:
                raise ValueError("an elastic job chooses its own ranks, so init() takes no comm")
            adopt(worker.start_job() if worker else startup.start(strategy.environment(), among))


def adopt(job: Job) -> None:
    """Makes a job that has just started this process's."""
    global _job
    _job = job
    # Registered last, so that it runs before whatever finalises MPI.
    atexit.register(shutdown)


def shutdown() -> None:
    global _job
    with _lock:
        if _job is None or _job.process_id != os.getpid():
            return
        job, _job = _job, None
        atexit.unregister(shutdown)
        job.close()


def running() -> Job | None:
    return _job


def confirm() -> None:
    """Waits for the GPU's collectives that the host has run ahead of, and raises if one fails."""
    if _job is not None:
        _job.engine.confirm()


def job() -> Job:
    if _job is None:
        # Libraries learn from this type, and from these first words, that there is no job.
        raise ValueError("Horovod has not been initialized; use hvd.init(), which starts Perseus")
    return _job


def world() -> Communicator:
    return job().comms.world
