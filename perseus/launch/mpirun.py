"""One agent for each rank, started by Open MPI's or MPICH's mpirun. They call the launcher back."""

from __future__ import annotations

import contextlib
import os
import secrets
import shlex
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from perseus.errors import LaunchError
from perseus.launch import deadline
from perseus.launch.agent import python_command
from perseus.launch.agents import AgentHandle, Child, Starter
from perseus.launch.ssh import ssh_commands
from perseus.settings import SECRET_VARIABLE
from perseus.transport import between_hosts, interfaces, mpi_library
from perseus.transport.handshake import Door
from perseus.transport.messages import Link
from perseus.transport.placement import list_ranks

_POLL_SECONDS = 0.25


def _find_mpirun(seconds: float) -> tuple[str, bool]:
    """How to call it, and whether it is Open MPI's. The other kind is MPICH's, Hydra."""
    path = shutil.which("mpirun")
    if path is None:
        raise LaunchError("there is no mpirun on PATH: install Open MPI or MPICH, or use --gloo")
    version = deadline.run([path, "--version"], seconds, os.environ)
    family, words = mpi_library.family(version.output), version.output.strip()
    if family is None and version.failure:
        raise LaunchError(f"`{path} --version` failed ({version.failure}). {words}".strip())
    if family is None:
        raise LaunchError(f"{path} is neither Open MPI's nor MPICH's; its version is: {words}")
    # Given its whole path, Open MPI finds itself on hosts where a login does not, but it also puts
    # its libraries first. The system's must not hide the user's.
    return "mpirun" if path in ("/usr/bin/mpirun", "/bin/mpirun") else path, family == "Open MPI"


class MpiStarter(Starter):
    def start(self, on_agent: Callable[[AgentHandle], None]) -> None:
        self._secret = secrets.token_hex(32)
        self._folder = self._cleanup.enter_context(contextlib.ExitStack())  # for the start alone
        plan = self._plan
        path, is_open_mpi = _find_mpirun(plan.seconds_to_connect)
        remote = {host.name: ssh for host, ssh in zip(plan.hosts, ssh_commands(plan)) if ssh}
        if len({host.user for host in plan.hosts if host.name in remote}) > 1:
            raise ValueError(
                "mpirun logs in to all hosts as one user; name others in ~/.ssh/config"
            )
        addresses = self._own_addresses(list(remote)) if remote else ["127.0.0.1"]
        listener = between_hosts.listen(None if remote else addresses[0], 0, False)
        port = str(listener.getsockname()[1])
        self._open_door(listener, on_agent)

        environment = {**plan.environment(), SECRET_VARIABLE: self._secret}
        if remote:
            environment = self._ssh_variables(next(iter(remote.values()))) | environment
        options = (
            self._for_open_mpi()
            if is_open_mpi
            else self._for_hydra(addresses[0] if remote else None)
        )
        program = python_command(
            sys.executable, "perseus.launch.agent.main", "call", port, *addresses
        )
        command = [path, "-np", str(plan.size), *options, *plan.mpi_arguments, *program]
        if plan.is_verbose:
            self._console.say(shlex.join(command))
        self._mpirun = Child(self._loop, command, environment)
        self._mpirun.on_words = lambda data: self._console.pass_on(b"" if self.is_hushed else data)
        self._cleanup.callback(lambda: self._mpirun.close(not self._door.missing))
        self._watch()

    def _own_addresses(self, remote: Sequence[str]) -> list[str]:
        named = [
            interfaces.address_of(name, "--network-interface") for name in self._plan.interfaces
        ]
        towards = [interfaces.address_towards(name) or "" for name in remote[:1]]
        addresses = named or interfaces.outside_addresses(towards)
        if not addresses:
            raise LaunchError(f"this host has no address at which {remote[0]} could reach it")
        return addresses

    def _open_door(self, listener: socket.socket, on_agent: Callable[[AgentHandle], None]) -> None:
        def admit(rank: int, connection: socket.socket) -> None:
            link = Link.over(self._loop, connection)
            self._cleanup.callback(link.close)
            on_agent(AgentHandle(link, [rank], variables=self._own_path()))
            if not self._door.missing:
                self._folder.close()

        self._door = Door(
            self._loop, listener, self._secret.encode(), admit, range(self._plan.size)
        )
        self._folder.callback(self._door.close)

    def _own_path(self) -> dict[str, str]:
        """Open MPI puts its folder first, where there may be another `python`."""
        is_given = any(word.startswith("PATH=") for word in self._plan.mpi_arguments)
        return {} if is_given else {"PATH": os.environ.get("PATH", os.defpath)}

    def _ssh_variables(self, ssh: Sequence[str]) -> dict[str, str]:
        """A script, since mpirun would split a path at its spaces. The user's own choice wins."""
        forbids_programs = os.statvfs(tempfile.gettempdir()).f_flag & os.ST_NOEXEC
        parent = Path.home() if forbids_programs else None
        folder = self._folder.enter_context(
            tempfile.TemporaryDirectory(prefix="perseus-", dir=parent)
        )
        script = Path(folder, "ssh")
        script.write_text(f'#!/bin/sh\nexec {shlex.join(ssh)} "$@"\n', errors="surrogateescape")
        script.chmod(0o700)
        return {
            **dict.fromkeys(("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"), str(script)),
            **dict.fromkeys(
                ("OMPI_MCA_plm_rsh_no_tree_spawn", "PRTE_MCA_plm_ssh_no_tree_spawn"), "1"
            ),
            **dict.fromkeys(("HYDRA_LAUNCHER", "I_MPI_HYDRA_BOOTSTRAP"), "ssh"),
            **dict.fromkeys(("HYDRA_LAUNCHER_EXEC", "I_MPI_HYDRA_BOOTSTRAP_EXEC"), str(script)),
        }

    def _is_given(self, *names: str) -> bool:
        return any(word.lstrip("-").partition("=")[0] in names for word in self._plan.mpi_arguments)

    def _slots(self) -> str:
        return ",".join(f"{host.name}:{host.slots}" for host in self._plan.hosts)

    def _for_open_mpi(self) -> list[str]:
        options = ["--allow-run-as-root", "-H", self._slots()]
        if not self._is_given("rankfile", "rf", "cpu-set", "cpu-list"):
            options += [] if self._is_given("bind-to") else ["--bind-to", "none"]
            options += [] if self._is_given("map-by", "npernode", "N") else ["--map-by", "slot"]
        if self._plan.interfaces and not self._is_given("btl_tcp_if_include", "btl_tcp_if_exclude"):
            options += ["--mca", "btl_tcp_if_include", ",".join(self._plan.interfaces)]
        # By name alone, so that no value is on a command line.
        names = filter(str.isidentifier, [*self._plan.forwarded(), SECRET_VARIABLE])
        return options + [word for name in names for word in ("-x", name)]

    def _for_hydra(self, own_address: str | None) -> list[str]:
        options = ["-hosts", self._slots()]
        if self._is_given("iface", "localhost"):
            return options
        # Or the other hosts would have to resolve this one's name.
        return options + (["-localhost", own_address] if own_address else [])

    def _watch(self) -> None:
        self._loop.after(_POLL_SECONDS, self._watch)  # wakes the loop, which asks for a failure

    def failure(self) -> LaunchError | None:
        code = self._mpirun.process.poll()
        if code is None or not self._door.missing:
            return None
        self._mpirun.last_words()
        hosts = ", ".join(host.name for host in self._plan.hosts)
        text = f"mpirun exited with code {code} before {self.absent()} had started, on {hosts}"
        return LaunchError(text, code if code > 0 else 1)

    def absent(self) -> str:
        return list_ranks(self._door.missing)
