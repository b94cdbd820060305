"""Meets the other ranks, by whatever way the launcher offers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perseus import log, settings
from perseus.errors import SettingsError, StartError
from perseus.rendezvous import detection, horovod, key_value, mpi_guard, pmi, slurm
from perseus.rendezvous.base import Alone, Rendezvous, place_among
from perseus.rendezvous.detection import Launch, Launcher

DEFAULT_MASTER_PORT = 6666


def meet(environment: Mapping[str, str], launch: Launch, among: Any = None) -> Rendezvous:
    """`among` is an mpi4py communicator, or a tuple of the launched ranks that form this job."""
    launcher, rank, size = launch.launcher, launch.rank, launch.size
    if size is None or launcher is Launcher.MPIRUN or not isinstance(among, (tuple, type(None))):
        return _through_mpi(environment, launch, among)
    if launcher is Launcher.PERSEUSRUN:
        return _through_perseusrun(environment, rank, size, among)
    if launcher is Launcher.HOROVODRUN:
        return horovod.through_horovodrun(environment, rank, size, among)
    if size == 1:
        place_among(among or [0], 0, 1)
        return Alone()
    if launcher is Launcher.TORCHRUN:
        return _through_torchrun(environment, rank, size, among)
    if pmi.is_offered(environment):
        if pmi.is_usable(size):
            return _through_mpi(environment, launch, among)
        if rank == 0:
            log.warning("perseus: mpi4py cannot use srun's PMI, so MPI is not used")
    return slurm.through_srun(environment, rank, size, among)


def _through_perseusrun(
    environment: Mapping[str, str], rank: int, size: int, among: Sequence[int] | None
) -> Rendezvous:
    directory = environment[settings.RENDEZVOUS_VARIABLE]
    if directory != environment.get(settings.AGENT_VARIABLE):  # the user's own directory
        from perseus.rendezvous import torch_store

        return torch_store.through_directory(Path(directory), rank, size, among)
    host = environment.get("HOROVOD_HOSTNAME")
    return key_value.through_agent(Path(directory), host, rank, size, among)


def _through_torchrun(
    environment: Mapping[str, str], rank: int, size: int, among: Sequence[int] | None
) -> Rendezvous:
    from perseus.rendezvous import torch_store

    if "MASTER_ADDR" not in environment:
        raise SettingsError(
            "RANK and WORLD_SIZE are set, but MASTER_ADDR, rank 0's host, is not: set it, or "
            "start the job with perseusrun"
        )
    if "MASTER_PORT" in environment:
        port = detection.whole_number(environment, "MASTER_PORT")
    else:
        port = settings.read_one(environment, "master_port") or DEFAULT_MASTER_PORT
    address = environment["MASTER_ADDR"]
    return torch_store.through_master(environment, address, port, rank, size, among)


def _through_mpi(environment: Mapping[str, str], launch: Launch, among: Any) -> Rendezvous:
    has_threads = not settings.read_or_none(environment, "no_mpi_threads")
    try:
        import mpi4py

        if not has_threads:
            mpi4py.rc.thread_level = "serialized"  # the lanes then take turns
        from perseus.rendezvous import mpi
    except (ImportError, RuntimeError) as error:
        raise StartError(
            f"mpirun started this job, but mpi4py cannot load MPI: {error}. perseusrun needs none"
        ) from error
    mpi.start(has_threads)
    if not mpi.is_meant_to_be_alone(among) and (complaint := mpi.mismatch(launch)):
        if launch.launcher is Launcher.MPIRUN:
            raise StartError(complaint)
        if launch.size and launch.size > 1:
            raise mpi_guard.refusal(launch.size)
    return mpi.MpiRendezvous(among)
