"""Works out from the environment which launcher started this process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perseus import settings
from perseus.errors import SettingsError, StartError
from perseus.rendezvous.base import Alone, Rendezvous, place_among

DEFAULT_MASTER_PORT = 6666

_MPI_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


def meet(environment: Mapping[str, str], among: Any = None) -> Rendezvous:
    """`among` is an mpi4py communicator, or a tuple of the launched ranks that form this job."""
    environment = {name: text.strip() for name, text in environment.items() if text.strip()}
    if not isinstance(among, (tuple, type(None))):
        return _through_mpi(environment, among)
    from_ddp = "RANK" in environment and "WORLD_SIZE" in environment
    from_perseusrun = settings.RENDEZVOUS_VARIABLE in environment
    from_mpi = any(name in environment for name in (*_MPI_SIZE_VARIABLES, "PMIX_RANK"))
    tasks = _variable_of_srun_tasks(environment)

    use_ddp = settings.read_or_none(environment, "use_ddp_launcher")
    if use_ddp is None:
        # torchrun may itself run under mpirun. RANK alone may be a leftover of a cluster manager.
        by_torchrun = "TORCHELASTIC_RUN_ID" in environment
        use_ddp = from_ddp and (by_torchrun or not (from_perseusrun or from_mpi))
    if use_ddp and from_ddp:
        return _through_ddp_launcher(environment, among)
    if from_perseusrun:
        return _through_perseusrun(environment, among)
    if use_ddp:
        raise SettingsError(
            "PERSEUS_USE_DDP_LAUNCHER is 1, but RANK and WORLD_SIZE are not set: start the job "
            "with torchrun, or unset the variable"
        )
    if from_mpi:
        return _through_mpi(environment, among)
    if tasks:
        from perseus.rendezvous import slurm

        rank, size = _rank_and_size(environment, "SLURM_PROCID", tasks)
        return slurm.through_srun(environment, rank, size, among)
    if from_ddp and environment["WORLD_SIZE"] != "1":
        raise SettingsError(
            f"PERSEUS_USE_DDP_LAUNCHER is 0, but WORLD_SIZE is {environment['WORLD_SIZE']} and "
            "there is no mpirun, so each rank would train alone: unset the variable"
        )
    return _alone(among)


def _variable_of_srun_tasks(environment: Mapping[str, str]) -> str | None:
    """None unless srun started several tasks. A batch script has SLURM_NTASKS too, but no step."""
    is_in_step = "SLURM_STEP_ID" in environment or "SLURM_STEPID" in environment
    has_own_count = "SLURM_STEP_NUM_TASKS" in environment
    name = "SLURM_NTASKS" if is_in_step and not has_own_count else "SLURM_STEP_NUM_TASKS"
    return name if environment.get(name, "1") != "1" else None


def _through_perseusrun(environment: Mapping[str, str], among: Sequence[int] | None) -> Rendezvous:
    from perseus.rendezvous import key_value, torch_store

    rank, size = _rank_and_size(environment, "HOROVOD_RANK", "HOROVOD_SIZE")
    directory = environment[settings.RENDEZVOUS_VARIABLE]
    if directory != environment.get(settings.AGENT_VARIABLE):  # the user's own directory
        return torch_store.through_directory(Path(directory), rank, size, among)
    host = environment.get("HOROVOD_HOSTNAME")
    return key_value.through_agent(Path(directory), host, rank, size, among)


def _alone(among: Sequence[int] | None) -> Rendezvous:
    place_among(among or [0], 0, 1)
    return Alone()


def _whole_number(environment: Mapping[str, str], name: str) -> int:
    text = environment.get(name, "")
    if not text.isdecimal():
        raise SettingsError(f"{name} is {text!r}; it accepts a whole number")
    return int(text)


def _rank_and_size(
    environment: Mapping[str, str], rank_name: str, size_name: str
) -> tuple[int, int]:
    rank, size = _whole_number(environment, rank_name), _whole_number(environment, size_name)
    if rank >= size:
        raise SettingsError(f"{rank_name} is {rank}; it must be below {size_name}, which is {size}")
    return rank, size


def _through_ddp_launcher(
    environment: Mapping[str, str], among: Sequence[int] | None
) -> Rendezvous:
    from perseus.rendezvous import torch_store

    rank, size = _rank_and_size(environment, "RANK", "WORLD_SIZE")
    if size == 1:
        return _alone(among)
    if "MASTER_ADDR" not in environment:
        raise SettingsError("RANK and WORLD_SIZE are set, but MASTER_ADDR, rank 0's host, is not")
    if "MASTER_PORT" in environment:
        port = _whole_number(environment, "MASTER_PORT")
    else:
        port = settings.read_one(environment, "master_port") or DEFAULT_MASTER_PORT
    return torch_store.through_master(
        environment, environment["MASTER_ADDR"], port, rank, size, among
    )


def _through_mpi(environment: Mapping[str, str], among: Any) -> Rendezvous:
    sizes = [name for name in (*_MPI_SIZE_VARIABLES, "SLURM_STEP_NUM_TASKS") if name in environment]
    has_threads = not settings.read_or_none(environment, "no_mpi_threads")
    try:
        import mpi4py

        if not has_threads:
            mpi4py.rc.thread_level = "serialized"  # the lanes then take turns
        from perseus.rendezvous.mpi import MpiRendezvous
    except (ImportError, RuntimeError) as error:
        raise StartError(f"mpirun started this job, but mpi4py cannot load MPI: {error}") from error
    return MpiRendezvous(
        _whole_number(environment, sizes[0]) if sizes else None, among, has_threads
    )
