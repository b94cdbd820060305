"""The lines that rank 0 prints when a job starts, and when it first uses a GPU."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping

from perseus import __version__, strategy
from perseus._core import GpuRoute
from perseus.rendezvous.base import Rendezvous
from perseus.settings import (
    AUTO,
    IDLE_VARIABLES,
    OF_GRADIENTS,
    Half,
    Mode,
    Settings,
    Transport,
    Wire,
    overruled,
)
from perseus.transport.placement import Placement, count

_FP32 = "FP32"
_PLAIN = f"{_FP32}, since collectives are not compressed"


class FrontEnd(enum.Enum):
    """What a job is started for."""

    HOROVOD = enum.auto()
    DDP = enum.auto()  # beside a group of torch's own
    BACKEND = enum.auto()  # which may or may not get a DDP model later


def _block_format(settings: Settings, one_host: bool, flat: bool) -> str:
    if one_host or settings.wire_bits == 32:
        return _FP32
    blocks = f"blocks of {settings.wire_bits} bits"
    if settings.wire_bits == AUTO:
        blocks = "blocks of 8 bits" if settings.local_steps else "an automatic width"
    return blocks if flat else f"FP32 inside a host and {blocks} between hosts"


def _wire_format(settings: Settings, wire: Wire, one_host: bool, flat: bool) -> str:
    if settings.uses_blocks:
        return _block_format(settings, one_host, flat)
    if wire is Wire.UNCOMPRESSED or (wire is Wire.MIXED and one_host):
        return _FP32
    scale = AUTO if settings.gradient_scale == AUTO else f"{settings.gradient_scale:g}"
    half = "BF16" if settings.half is Half.BF16 else f"FP16 x {scale}"
    return half if wire is Wire.FP16 or flat else f"FP32 inside a host and {half} between hosts"


def wire_on_host(settings: Settings, one_host: bool, alone: bool) -> str:
    flat = not one_host and settings.mode is Mode.FLAT
    return _FP32 if alone else _wire_format(settings, settings.wire, one_host, flat)


def _savings(settings: Settings, alone: bool, one_host: bool) -> str:
    parts = []
    if settings.local_steps and not one_host:
        parts.append(
            f"{count(settings.local_steps, 'local step')}, outer rate {settings.outer_lr:g}, "
            f"outer momentum {settings.outer_momentum:g}"
        )
    if settings.accumulated_steps > 1:
        parts.append(f"an update every {settings.accumulated_steps} steps")
    if settings.downsampling > 1 and not alone:
        parts.append(f"1/{settings.downsampling} of the elements, momentum {settings.momentum:g}")
    if settings.power_sgd and not alone:
        parts.append(
            f"{settings.power_sgd.name.lower()} PowerSGD of rank {settings.power_sgd_rank} "
            f"from step {settings.power_sgd_start}"
        )
    return "".join(f"; {part}" for part in parts)


def of_idle_variables(settings: Settings, where: str, is_idle: dict[str, bool]) -> str:
    idle = [settings.source_of(field) for field in settings.given if is_idle.get(field)]
    return f"; no effect {where}: {', '.join(idle)}" if idle else ""


def idle_without_reducer(settings: Settings) -> dict[str, bool]:
    wires = {"wire": settings.wire is not Wire.UNCOMPRESSED, "wire_bits": settings.wire_bits != 32}
    return dict.fromkeys(OF_GRADIENTS, True) | wires


def of_job(
    settings: Settings,
    placement: Placement,
    rendezvous: Rendezvous,
    network: Transport,
    front_end: FrontEnd,
) -> str:
    one_host = len(placement.hosts) == 1
    flat = not one_host and settings.mode is Mode.FLAT
    if one_host:
        transport = "shared memory"
    elif flat:
        transport = f"{network.value}, flat"
    else:
        transport = f"shared memory and {network.value}, two levels"
    in_force = settings.wire if placement.size > 1 else Wire.UNCOMPRESSED
    alone = placement.size == 1
    wire = wire_on_host(settings, one_host, alone)

    idle_anywhere = {
        "gradient_scale": in_force is Wire.UNCOMPRESSED or settings.half is Half.BF16,
        **dict.fromkeys(("half", "downsampling", "power_sgd", "replays"), alone),
        "momentum": alone or settings.downsampling == 1,
        **dict.fromkeys(("power_sgd_rank", "power_sgd_start"), alone or not settings.power_sgd),
        "wire_bits": one_host and settings.wire_bits != 32,
        "local_steps": one_host,
        **dict.fromkeys(("outer_lr", "outer_momentum"), one_host or not settings.local_steps),
        "two_networks": one_host,
        "mode": one_host,
        "transport": one_host,
        "interfaces": one_host,
        "no_mpi_threads": not rendezvous.is_mpi,
        "mark_cycles": settings.timeline in ("", "DYNAMIC") and not settings.timeline_of_all,
        "timeline": bool(settings.timeline_of_all),
        "stall_warning": settings.no_stall_check,
        "stall_limit": settings.no_stall_check,
        "master_port": not rendezvous.takes_port or (one_host and not rendezvous.master_address),
        "checkpoint_dir": front_end is not FrontEnd.HOROVOD,
        "checkpoint_seconds": front_end is not FrontEnd.HOROVOD or not settings.checkpoint_dir,
        "perf_check_steps": alone,
        **dict.fromkeys(
            ("allgather_concatenates", "dynamic_process_sets"), front_end is not FrontEnd.HOROVOD
        ),
    }
    idle_on_host = {
        "gradient_scale": wire == _FP32 and not idle_anywhere["gradient_scale"],
        "half": settings.half is Half.BF16 and in_force is Wire.MIXED and one_host,
        "two_networks": not one_host,
        **dict.fromkeys(("gpu_transport", "nccl_interfaces", "nccl_library"), True),
    }
    if front_end is FrontEnd.BACKEND:
        is_idle = {
            f: not idle_anywhere.get(f) and x for f, x in idle_without_reducer(settings).items()
        }
        wire = _PLAIN
        if is_idle.pop("wire_bits") and "wire_bits" in settings.given:
            wire += f", but FSDP's gradients cross in blocks of {settings.bits_of_fsdp} bits"
        wire += of_idle_variables(settings, "without DDP", is_idle)
        if settings.nan_check or settings.perf_check_steps:
            wire += "; the checks need an optimizer of torch.optim"
    else:
        wire += _savings(settings, alone, one_host)
    if settings.checkpoint_dir and not idle_anywhere["checkpoint_dir"]:
        wire += f"; commits inside hvd.elastic.run go to {settings.checkpoint_dir}"
    return (
        f"perseus {__version__}: {count(placement.size, 'rank')} on "
        f"{count(len(placement.hosts), 'host')}; transport {transport}; "
        f"{count(settings.lanes, 'lane')}; wire format {wire}"
        + of_idle_variables(settings, "in this job", idle_anywhere)
        + of_idle_variables(settings, "on host tensors", idle_on_host)
    )


def of_ddp(settings: Settings, wire: str, alone: bool, one_host: bool) -> str:
    return f"perseus: DDP's gradients have wire format {wire}{_savings(settings, alone, one_host)}"


def of_idle(environment: Mapping[str, str]) -> str:
    idle = [name for name in IDLE_VARIABLES if environment.get(name, "").strip()]
    lists = {"nothing to tune": idle, "overruled": overruled(environment) + strategy.overruled()}
    return "".join(f"; {title}: {', '.join(names)}" for title, names in lists.items() if names)


def of_settings(settings: Settings) -> str:
    names = [field.name for field in dataclasses.fields(settings) if field.metadata]
    values = (f"{settings.source_of(name)}={getattr(settings, name)!r}" for name in names)
    return f"perseus: in force: {', '.join(values)}"


def wire_on_nccl(settings: Settings, one_host: bool, flat: bool, tcp_host: str | None) -> str:
    for field in ("wire_bits",) * (not one_host) + ("wire",):
        if field in settings.given:
            wire = _wire_format(settings, settings.wire, one_host, flat)
            return f"{wire}, as {settings.source_of(field)} asks"
    if one_host or tcp_host is None:
        return f"{_FP32}, since the {'GPUs are in one host' if one_host else 'hosts have RDMA'}"
    wire = _wire_format(settings, Wire.MIXED, one_host, flat)
    return f"{wire}, since host {tcp_host} has no RDMA and NCCL will use TCP"


def of_nccl(
    settings: Settings,
    placement: Placement,
    route: GpuRoute,
    tcp_host: str | None,
    front_end: FrontEnd,
) -> str:
    lanes = f"up to {route.lanes} lanes" if route.lanes > 1 else "1 lane"
    if route.is_short_of_shared_memory:
        lanes += ", for lack of room in /dev/shm"
    if route.lanes > 1 and not route.orders_launches:
        lanes += ", whose collectives take turns"
    if route.two_networks:
        lanes += ", the last on TCP and the others on RDMA"
    wire = wire_on_nccl(settings, len(placement.hosts) == 1, not route.two_level, tcp_host)
    levels = "two levels" if route.two_level else "flat"
    return (
        f"perseus: GPU tensors travel by {route.words}, {levels}; {lanes}; wire format "
        + (_PLAIN if front_end is FrontEnd.BACKEND else wire)
        + of_idle_variables(settings, "on them", {"gradient_scale": "FP16 x" not in wire})
    )


def of_cpu_reduce(settings: Settings, reason: str) -> str:
    is_idle = dict.fromkeys(("nccl_interfaces", "nccl_library", "two_networks"), True)
    return (
        f"perseus: GPU tensors travel by CPU-Reduce, through host memory, because {reason}"
        + of_idle_variables(settings, "in this job", is_idle)
    )
