"""What a rank holds while its job runs."""

from __future__ import annotations

import dataclasses
import os
import weakref

from perseus import _core, log, settings
from perseus.errors import HorovodInternalError
from perseus.rendezvous import blame
from perseus.rendezvous.base import Rendezvous
from perseus.runtime.communicators import Communicators
from perseus.runtime.gpu import GpuSetup
from perseus.runtime.metrics import MetricsFile
from perseus.runtime.timeline import Timeline
from perseus.transport.base import Network
from perseus.transport.placement import Placement


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    settings: settings.Settings
    placement: Placement
    engine: _core.Engine
    rendezvous: Rendezvous
    network: Network | None  # unless it has one host
    comms: Communicators
    timeline: Timeline
    host_labels: list[str]  # by rank
    gpu: GpuSetup
    metrics: MetricsFile | None
    process_id: int = dataclasses.field(default_factory=os.getpid)

    def __post_init__(self) -> None:
        _open[self] = None

    def close(self) -> None:
        _open.pop(self, None)
        try:
            self.engine.shutdown()
        finally:  # Ctrl-C ends the wait for the others, but the engine has stopped all the same
            told, fault = self.engine.ending(), self.engine.fault()
            if fault and not told:
                line = f"perseus: at shutdown: {fault.text}"
                log.warning(line)
            # The job of a process group names ranks by their numbers in the whole program.
            size = None if self.rendezvous.shown_ranks else self.placement.size
            blame.tell_launcher(self.rendezvous.shown(self.placement.rank), size, told or fault)
            if self.metrics:
                self.metrics.close()
            if self.network:
                self.network.close()
            self.rendezvous.close(1 if fault else 0)
        if fault and self.engine.has_unheard_failure():  # it may be about to save its weights
            raise HorovodInternalError(fault.text, fault)


_open: weakref.WeakKeyDictionary[Job, None] = weakref.WeakKeyDictionary()


def running() -> list[Job]:
    """Of all front ends, oldest first."""
    return [job for job in list(_open) if job.process_id == os.getpid()]
