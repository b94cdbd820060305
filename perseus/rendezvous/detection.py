"""Works out from the environment which launcher started this process, and as which rank."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping

from perseus import settings
from perseus.errors import SettingsError, StartError
from perseus.quoting import quote
from perseus.rendezvous import pmi, slurm_task

# An mpirun sets one of these, and srun none. The third is Hydra's, also with -pmi-port.
_OF_MPIRUN = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "MPI_LOCALNRANKS", "PMI_PORT")
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_MPI_RANKS = (
    *("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PMI_ID"),
    *("PALS_RANKID", "ALPS_APP_PE", "JSM_NAMESPACE_RANK"),  # of Cray's and IBM's launchers
)
# Signs of a job, with their values in a job of one.
_ALONE = {
    **dict.fromkeys(("HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE", "HOROVOD_CROSS_SIZE"), "1"),
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "1"),
    **dict.fromkeys(("HOROVOD_RANK", "SLURM_PROCID"), "0"),
}

# What this process has put in its own environment for torch. It says nothing of the launcher.
exported: dict[str, str] = {}


class Launcher(enum.Enum):
    NONE = enum.auto()
    TORCHRUN = enum.auto()
    PERSEUSRUN = enum.auto()
    HOROVODRUN = enum.auto()
    MPIRUN = enum.auto()
    SRUN = enum.auto()


@dataclasses.dataclass(frozen=True)
class Launch:
    launcher: Launcher
    rank: int = 0
    size: int | None = 1  # some launchers of MPI tell only the library


def launchers_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment as the other functions here take it."""
    given = ((name, text.strip()) for name, text in environment.items())
    return {name: text for name, text in given if text and text != exported.get(name)}


def detect(environment: Mapping[str, str]) -> Launch:
    """Raises if there is a sign of a job that cannot be joined."""
    by_perseusrun = settings.RENDEZVOUS_VARIABLE in environment
    by_mpirun = _is_by_mpirun(environment)
    by_horovodrun = settings.HOROVOD_SERVER_VARIABLE in environment and not (
        by_mpirun and environment.get("HOROVOD_SIZE") == "1"
    )
    tasks = slurm_task.variable_of_count(environment)
    has_tasks = tasks is not None and environment[tasks] != "1"
    # A script under srun often sets torch's variables itself, but not to say that it is alone.
    has_pmi = pmi.is_offered(environment) and not _has_more_ranks(environment, tasks or "")
    srun_wins = has_tasks and (has_pmi or environment.get("WORLD_SIZE") == "1")
    if _is_by_torchrun(environment, by_perseusrun or by_horovodrun or by_mpirun or srun_wins):
        return _numbered(Launcher.TORCHRUN, environment, "RANK", "WORLD_SIZE")
    if by_perseusrun:
        return _numbered(Launcher.PERSEUSRUN, environment, "HOROVOD_RANK", "HOROVOD_SIZE")
    if by_horovodrun:
        return _numbered(Launcher.HOROVODRUN, environment, "HOROVOD_RANK", "HOROVOD_SIZE")
    if by_mpirun:
        rank = _first_number(environment, _MPI_RANKS) or 0
        return Launch(Launcher.MPIRUN, rank, _first_number(environment, _MPI_SIZES))
    if tasks and has_tasks and slurm_task.is_task(environment):
        return _numbered(Launcher.SRUN, environment, "SLURM_PROCID", tasks)
    _refuse_other_jobs(environment)
    return Launch(Launcher.SRUN if tasks else Launcher.NONE)


def _is_by_mpirun(environment: Mapping[str, str]) -> bool:
    if any(name in environment for name in _OF_MPIRUN):
        return True
    if tasks := slurm_task.variable_of_count(environment):  # srun has a PMI of its own
        count = environment[tasks]
        is_another = "PMIX_NAMESPACE" in environment or environment.get("PMI_SIZE", count) != count
        return is_another and not pmi.slurms_step(environment)
    return any(name in environment for name in (*_MPI_SIZES, *_MPI_RANKS))


def _is_by_torchrun(environment: Mapping[str, str], has_other_launcher: bool) -> bool:
    """Or by hand, with its variables."""
    place = [environment.get(name) for name in ("RANK", "WORLD_SIZE")]
    is_wanted = settings.read_or_none(environment, "use_ddp_launcher")
    if is_wanted is False:
        return False
    if None in place:
        if is_wanted and settings.RENDEZVOUS_VARIABLE not in environment:
            raise SettingsError(
                "PERSEUS_USE_DDP_LAUNCHER is 1, but RANK and WORLD_SIZE are not set: start the "
                "job with torchrun or perseusrun, or unset the variable"
            )
        return False
    if "TORCHELASTIC_RUN_ID" in environment:  # torchrun may itself run under another launcher
        return True
    if settings.AGENT_VARIABLE in environment:  # perseusrun sets them too, over any leftover
        if place == [environment.get(name) for name in ("HOROVOD_RANK", "HOROVOD_SIZE")]:
            return False
        if _has_more_ranks(environment, "HOROVOD_SIZE"):
            return True
    # Beside another launcher they may be a leftover of a cluster manager.
    return bool(is_wanted) or not has_other_launcher


def _has_more_ranks(environment: Mapping[str, str], launched: str) -> bool:
    """By torch's count than by that variable's, as when each launched process spawns several."""
    names = ("WORLD_SIZE", launched)
    if not all(environment.get(name, "").isdecimal() for name in names):
        return False
    return whole_number(environment, names[0]) > whole_number(environment, names[1])


def _refuse_other_jobs(environment: Mapping[str, str]) -> None:
    if "RANK" in environment and environment.get("WORLD_SIZE", "1") != "1":
        raise SettingsError(
            f"PERSEUS_USE_DDP_LAUNCHER is 0, but WORLD_SIZE is {environment['WORLD_SIZE']} and "
            "there is no mpirun or perseusrun, so each rank would train alone: unset the variable"
        )
    # Scripts have other uses for a lone RANK.
    signs = _ALONE | {"RANK": "0"} if "MASTER_ADDR" in environment else _ALONE
    for name, alone in signs.items():
        if environment.get(name, alone) != alone:
            raise StartError(
                f"{name} is {quote(environment[name])}, but nothing says how to reach the job's "
                "other ranks, so each would train alone. Start the job with perseusrun, or unset "
                "the variable for a job of one rank"
            )


def whole_number(environment: Mapping[str, str], name: str) -> int:
    text = environment.get(name, "")
    if not (text.isdecimal() and len(text) < 10):
        raise SettingsError(f"{name} is {quote(text)}; it accepts a whole number below 10^9")
    return int(text)


def _first_number(environment: Mapping[str, str], names: tuple[str, ...]) -> int | None:
    return next((whole_number(environment, name) for name in names if name in environment), None)


def _numbered(
    launcher: Launcher, environment: Mapping[str, str], rank_name: str, size_name: str
) -> Launch:
    rank, size = whole_number(environment, rank_name), whole_number(environment, size_name)
    if rank >= size:
        raise SettingsError(f"{rank_name} is {rank}; it must be below {size_name}, which is {size}")
    return Launch(launcher, rank, size)
