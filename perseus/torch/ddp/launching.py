"""Lets `init_process_group` do without torchrun's variables under mpirun, srun and horovodrun."""

from __future__ import annotations

import atexit
import os
from collections.abc import Mapping

import torch.distributed as dist

from perseus.rendezvous import detection, for_torch, launchers
from perseus.rendezvous.base import Rendezvous
from perseus.rendezvous.detection import Launcher
from perseus.runtime import crash, current
from perseus.runtime.job import Job
from perseus.torch.ops import objects


class _InJob(Rendezvous):
    """After `hvd.init()` the group has the job's ranks, which may be some of the launcher's."""

    def __init__(self, job: Job) -> None:
        self._world = job.comms.world
        self.rank, self.size = self._world.index, self._world.size

    def allgather(self, message: bytes) -> list[bytes]:
        return list(objects.allgather_object(message, "init_process_group", self._world).values())


def meet(rank: int | None, size: int | None) -> tuple[dist.Store, int, int] | None:
    """Takes what the program has passed, if anything. Returns None to leave it to torch."""
    given = detection.launchers_variables(os.environ)
    if rank is None and "RANK" in given:
        rank = detection.whole_number(given, "RANK")
    if size is None and "WORLD_SIZE" in given:
        size = detection.whole_number(given, "WORLD_SIZE")
    rendezvous = _rendezvous(given, size)
    if rendezvous is None:
        return None
    rendezvous.entrance = "init_process_group()"
    rank = rendezvous.rank if rank is None else rank
    return for_torch.open_store(rendezvous, given, rank), rank, rendezvous.size


def _rendezvous(given: Mapping[str, str], size: int | None) -> Rendezvous | None:
    """Another size than the launcher's is that of processes which the program has started."""
    if job := current.running():
        is_ours = job.process_id == os.getpid() and size in (None, job.placement.size)
        return _InJob(job) if is_ours else None
    # The ranks have no MASTER_ADDR or MASTER_PORT to go with these.
    given = {name: text for name, text in given.items() if name not in ("RANK", "WORLD_SIZE")}
    launch = detection.detect(given)
    if launch.launcher is Launcher.NONE or (size and launch.size and size != launch.size):
        return None
    rendezvous = launchers.meet(given, launch)
    crash.watch_exit_codes()
    atexit.register(lambda: rendezvous.close(crash.exit_code()))
    return rendezvous
