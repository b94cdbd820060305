"""What each kind of mpirun has to be told, and in which words. The user's own choice wins."""

from __future__ import annotations

import abc
import contextlib
import os
import re
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from perseus.errors import LaunchError
from perseus.launch import deadline, hosts
from perseus.launch.hosts import Host
from perseus.launch.plan import LaunchPlan
from perseus.quoting import shorten
from perseus.settings import SECRET_VARIABLE
from perseus.transport import interfaces, mpi_library


class Dialect(abc.ABC):
    _HOST_LISTS: Collection[str]  # the flags that name hosts
    _HOST_FILES: Collection[str]

    def __init__(self, program: str, plan: LaunchPlan) -> None:
        self.program = program
        self._plan = plan

    @abc.abstractmethod
    def options(self, folder: Path, own_address: str | None) -> list[str]:
        """The folder is for files that mpirun reads. With no other host there is no address."""

    @abc.abstractmethod
    def ssh_variables(self, script: str) -> dict[str, str]:
        """They have this host call the script for every other, none of which has it."""

    def variables(self) -> dict[str, str]:
        return {}

    @property
    def overrules_hosts(self) -> bool:
        """Whether the user's arguments for mpirun name hosts, in place of the plan's."""
        return self._is_given(*self._HOST_LISTS, *self._HOST_FILES)

    def hosts(self) -> Sequence[Host] | None:
        """None if only mpirun can make them out."""
        if not self.overrules_hosts:
            return self._plan.hosts
        with contextlib.suppress(ValueError):
            found = [
                host for text in self._given(*self._HOST_LISTS) for host in hosts.from_list(text)
            ]
            # A pipe can be read only once.
            for path in filter(os.path.isfile, self._given(*self._HOST_FILES)):
                found += hosts.from_file(path)
            return found or None
        return None

    def _given(self, *names: str) -> list[str]:
        """What follows each of these flags among the user's arguments."""
        words = self._plan.mpi_arguments
        parts = [word.lstrip("-").partition("=") for word in words]
        pairs = zip(parts, [*words[1:], ""])
        return [value or following for (name, _, value), following in pairs if name in names]

    def _is_given(self, *names: str) -> bool:
        return bool(self._given(*names))

    def _slots(self) -> list[str]:
        return [f"{host.name}:{host.slots}" for host in self._plan.hosts]


class OpenMpi(Dialect):
    _HOST_LISTS = ("H", "host")
    _HOST_FILES = ("hostfile", "machinefile", "default-hostfile")

    @property
    def overrules_hosts(self) -> bool:
        """A list may choose among the hosts of a file."""
        chooses = self._plan.names_hosts and not self._is_given(*self._HOST_LISTS)
        return super().overrules_hosts and not chooses

    def options(self, folder: Path, own_address: str | None) -> list[str]:
        options = ["--allow-run-as-root"]
        options += [] if self.overrules_hosts else ["-H", ",".join(self._slots())]
        if not self._is_given("rankfile", "rf", "cpu-set", "cpu-list"):
            options += [] if self._is_given("bind-to") else ["--bind-to", "none"]
            options += [] if self._is_given("map-by", "npernode", "N") else ["--map-by", "slot"]
        if self._plan.interfaces and not self._is_given("btl_tcp_if_include", "btl_tcp_if_exclude"):
            options += ["--mca", "btl_tcp_if_include", ",".join(self._plan.interfaces)]
        # By name alone, so that no value is on a command line.
        names = filter(str.isidentifier, [*self._plan.forwarded(), SECRET_VARIABLE])
        return options + [word for name in names for word in ("-x", name)]

    def ssh_variables(self, script: str) -> dict[str, str]:
        return {
            "OMPI_MCA_plm_rsh_agent": script,
            "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
            "PRTE_MCA_plm_ssh_agent": script,
            "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
        }


class Mpich(Dialect):
    _HOST_LISTS: Collection[str] = ("hosts", "host", "hostlist")
    _HOST_FILES: Collection[str] = ("f", "hostfile", "machinefile", "machine")

    def options(self, folder: Path, own_address: str | None) -> list[str]:
        options = [] if self.overrules_hosts else self._host_options(folder)
        if own_address and not self._is_given("iface", "localhost"):
            options += self._to_call_back_at(own_address)
        return options

    def _to_call_back_at(self, address: str) -> list[str]:
        """Or the other hosts would have to resolve this one's name."""
        return ["-localhost", address]

    def _host_options(self, folder: Path) -> list[str]:
        return ["-hosts", ",".join(self._slots())]

    def variables(self) -> dict[str, str]:
        """Under Slurm it would ask srun for a node named localhost. With ssh it forks there."""
        return {"HYDRA_LAUNCHER": "ssh"}

    def ssh_variables(self, script: str) -> dict[str, str]:
        return {"HYDRA_LAUNCHER_EXEC": script}


class IntelMpi(Mpich):
    _HOST_LISTS = (*Mpich._HOST_LISTS, "hosts-group")

    def _to_call_back_at(self, address: str) -> list[str]:
        """It takes -localhost too, and ignores it. Its -iface knows only IPv4."""
        name = interfaces.name_of(address)
        is_open = "I_MPI_HYDRA_IFACE" not in self._plan.environment() and ":" not in address
        return ["-iface", name] if name and is_open else []

    def _host_options(self, folder: Path) -> list[str]:
        """Only a machine file can give each host its own number, and it wins over -ppn."""
        if self._is_given("ppn", "perhost", "grr", "rr"):
            return ["-hosts", ",".join(host.name for host in self._plan.hosts)]
        (folder / "machines").write_text("".join(f"{each}\n" for each in self._slots()))
        return ["-machinefile", str(folder / "machines")]

    def variables(self) -> dict[str, str]:
        """By itself it binds ranks to cores, and prefers a batch system's places to ours."""
        words = [*self._plan.environment(), *self._plan.mpi_arguments]
        binds = any(re.match(r"I_MPI_PIN|-+(binding|bind-to|cpu-bind)", word) for word in words)
        return {
            "I_MPI_HYDRA_BOOTSTRAP": "ssh",
            "I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": "0",
            **({} if binds else {"I_MPI_PIN": "0"}),
        }

    def ssh_variables(self, script: str) -> dict[str, str]:
        return {"I_MPI_HYDRA_BOOTSTRAP_EXEC": script, "I_MPI_HYDRA_BRANCH_COUNT": "0"}


def find(plan: LaunchPlan) -> Dialect:
    """That of the mpirun on PATH."""
    path = shutil.which("mpirun")
    if path is None:
        raise LaunchError("there is no mpirun on PATH: install Open MPI or MPICH, or use --gloo")
    version = deadline.run([path, "--version"], plan.seconds_to_connect, os.environ)
    family, words = mpi_library.family(version.output), shorten(version.output.strip(), 600)
    if family is None and version.failure:
        raise LaunchError(f"`{path} --version` failed ({version.failure}). {words}".strip())
    if family is None:
        raise LaunchError(f"{path} is neither Open MPI's nor MPICH's; its version is: {words}")
    kind = (
        OpenMpi if family == "Open MPI" else IntelMpi if "Intel(R) MPI" in version.output else Mpich
    )
    # Given its whole path, Open MPI finds itself on hosts where a login does not, but it also puts
    # its libraries first. The system's must not hide the user's.
    return kind("mpirun" if path in ("/usr/bin/mpirun", "/bin/mpirun") else path, plan)
