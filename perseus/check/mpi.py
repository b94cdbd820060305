"""The two halves of MPI: the library that mpi4py loads, and the mpirun on PATH."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import os
import re
import shutil

from perseus.check.finding import Finding, problem
from perseus.launch import deadline
from perseus.transport import mpi_library

_INSTALL = "Install Open MPI or MPICH, or start jobs with perseusrun or torchrun"


@dataclasses.dataclass(frozen=True)
class Mpi:
    versions: list[Finding]
    transport: Finding
    usable_mpirun: str | None = None


def _mpi4py_version() -> str:
    try:
        return importlib.metadata.version("mpi4py")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _name_of_launcher(output: str) -> str:
    hydra = re.search(r"HYDRA.*?Version:\s*(\S+)", output, re.DOTALL)
    return f"HYDRA {hydra[1]}" if hydra else output.strip().partition("\n")[0]


def examine(seconds: float) -> Mpi:
    try:
        library, load_failure = mpi_library.name(seconds), ""
    except mpi_library.UnusableMpiError as error:
        library, load_failure = "no MPI library", str(error)
    versions = [Finding("mpi4py", f"{_mpi4py_version()}, with {library}")]

    mpirun = shutil.which("mpirun")
    if mpirun is None:
        versions.append(Finding("mpirun", "not on PATH"))
        return Mpi(versions, Finding("MPI", f"unusable: there is no mpirun on PATH. {_INSTALL}"))
    asked = deadline.run([mpirun, "--version"], seconds, os.environ)
    launcher = _name_of_launcher(asked.output)
    versions.append(Finding("mpirun", f"{mpirun}: {launcher or 'no version'}"))

    library_family, launcher_family = map(mpi_library.family, (library, launcher))
    if asked.failure:
        obstacle = f"`mpirun --version` failed ({asked.failure}). {_INSTALL}"
    elif load_failure:
        obstacle = (
            f"mpi4py cannot load MPI ({load_failure}). Install mpi4py, and put the folder with "
            "this mpirun's libmpi on LD_LIBRARY_PATH"
        )
    elif {library_family, launcher_family} == {"Open MPI", "MPICH"}:
        obstacle = (
            f"mpi4py loads {library_family}, but mpirun is {launcher_family}'s. Put "
            f"{library_family}'s mpirun first on PATH"
        )
    else:
        needs_leave = os.geteuid() == 0 and launcher_family == "Open MPI"
        as_root = "; as root, give mpirun --allow-run-as-root" if needs_leave else ""
        return Mpi(versions, Finding("MPI", f"usable{as_root}"), mpirun)
    return Mpi(versions, problem("MPI", f"unusable: {obstacle}"))
