"""The line that rank 0 prints when a job starts."""

from __future__ import annotations

from perseus import __version__
from perseus.job.placement import Placement
from perseus.job.rendezvous import Rendezvous
from perseus.settings import Mode, Settings, Wire, variable_of


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def summarize(settings: Settings, placement: Placement, rendezvous: Rendezvous) -> str:
    one_host = len(placement.hosts) == 1
    flat = not one_host and settings.mode is Mode.FLAT
    if one_host:
        transport = "shared memory"
    elif flat:
        transport = f"{rendezvous.transport_name}, flat"
    else:
        transport = f"shared memory and {rendezvous.transport_name}, two levels"

    compressed = settings.wire is Wire.FP16 or (settings.wire is Wire.MIXED and not one_host)
    if not compressed or placement.size == 1:
        wire = "FP32"
    elif settings.wire is Wire.FP16 or flat:
        wire = f"FP16 x {settings.gradient_scale:g}"
    else:
        wire = f"FP32 inside a host and FP16 x {settings.gradient_scale:g} between hosts"

    is_idle = {
        "gradient_scale": wire == "FP32",
        "mode": one_host,
        "interfaces": one_host,
        "master_port": rendezvous.master_address is None,
    }
    idle = [variable_of(field) for field in settings.given if is_idle.get(field)]
    return (
        f"perseus {__version__}: {_count(placement.size, 'rank')} on "
        f"{_count(len(placement.hosts), 'host')}; transport {transport}; "
        f"{_count(settings.lanes, 'lane')}; wire format {wire}"
        + (f"; no effect in this job: {', '.join(idle)}" if idle else "")
    )
