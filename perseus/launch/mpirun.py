"""One agent for each rank, started by mpirun. They call the launcher back."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
import shlex
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from perseus.errors import LaunchError
from perseus.launch import mpi_dialects, mpirun_ssh, ssh
from perseus.launch.agent import python_command
from perseus.launch.agents import AgentHandle, Child, Starter
from perseus.launch.hosts import Host
from perseus.quoting import first_few
from perseus.settings import SECRET_VARIABLE
from perseus.transport import between_hosts, interfaces
from perseus.transport.handshake import Door
from perseus.transport.messages import Link
from perseus.transport.placement import list_ranks

_POLL_SECONDS = 0.25


class MpiStarter(Starter):
    def start(self, on_agent: Callable[[AgentHandle], None]) -> None:
        self._secret = secrets.token_hex(32)
        self._for_the_start = self._cleanup.enter_context(contextlib.ExitStack())
        plan = self._plan
        dialect = mpi_dialects.find(plan)
        if dialect.overrules_hosts and plan.names_hosts:
            self._console.say("no effect, since --mpi-args names hosts: -H, --hostfile")
        self._hosts = dialect.hosts() or ()
        remote = list(itertools.compress(self._hosts, ssh.for_each(self._hosts, ssh.is_remote)))
        is_local = bool(self._hosts) and not remote
        addresses = ["127.0.0.1"] if is_local else self._own_addresses(remote)
        listener = between_hosts.listen(addresses[0] if is_local else None, 0, False)
        port = str(listener.getsockname()[1])
        self._open_door(listener, on_agent)

        folder, defaults = self._make_folder(needs_script=not is_local), dialect.variables()
        fifo = None if is_local else self._make_folder(needs_script=False) / "errors"
        if fifo:
            defaults |= dialect.ssh_variables(self._write_ssh_script(folder, fifo, remote))
        environment = {**defaults, **plan.environment(), SECRET_VARIABLE: self._secret}
        options = dialect.options(folder, None if is_local else addresses[0])
        program = python_command(
            sys.executable, "perseus.launch.agent.main", "call", port, *addresses
        )
        command = [dialect.program, "-np", str(plan.size), *options, *plan.mpi_arguments, *program]
        if plan.is_verbose:
            self._console.say(shlex.join(command))
        self._mpirun = Child(self._loop, command, environment, fifo=fifo)
        self._mpirun.on_words = lambda data: self._console.pass_on(b"" if self.is_hushed else data)
        self._cleanup.callback(lambda: self._mpirun.close(not self._door.missing))
        self._watch()

    def _own_addresses(self, remote: Sequence[Host]) -> list[str]:
        named = [
            interfaces.address_of(name, "--network-interface") for name in self._plan.interfaces
        ]
        towards = [interfaces.address_towards(host.name) or "" for host in remote[:1]]
        addresses = named or interfaces.outside_addresses(towards)
        if not addresses:
            other = remote[0].name if remote else "another"
            raise LaunchError(f"this host has no address at which {other} could reach it")
        return addresses

    def _open_door(self, listener: socket.socket, on_agent: Callable[[AgentHandle], None]) -> None:
        def admit(rank: int, connection: socket.socket) -> None:
            link = Link.over(self._loop, connection)
            self._cleanup.callback(link.close)
            on_agent(AgentHandle(link, [rank], variables=self._own_path()))
            if not self._door.missing:
                self._for_the_start.close()

        self._door = Door(
            self._loop, listener, self._secret.encode(), admit, range(self._plan.size)
        )
        self._for_the_start.callback(self._door.close)

    def _own_path(self) -> dict[str, str]:
        """Open MPI puts its folder first, where there may be another `python`."""
        is_given = any(word.startswith("PATH=") for word in self._plan.mpi_arguments)
        return {} if is_given else {"PATH": os.environ.get("PATH", os.defpath)}

    def _make_folder(self, needs_script: bool) -> Path:
        forbids_programs = os.statvfs(tempfile.gettempdir()).f_flag & os.ST_NOEXEC
        parent = Path.home() if forbids_programs and needs_script else None
        folder = tempfile.TemporaryDirectory(prefix="perseus-", dir=parent)
        return Path(self._for_the_start.enter_context(folder))

    def _write_ssh_script(self, folder: Path, fifo: Path, remote: Sequence[Host]) -> str:
        """A script, since mpirun would split a path at its spaces."""
        user, *others = {host.user for host in remote} or {""}
        if others:
            raise ValueError(
                "mpirun logs in to all hosts as one user; name others in ~/.ssh/config"
            )
        plain = ssh.plain_ssh(self._plan, user)
        words = python_command(sys.executable, mpirun_ssh.__name__, str(fifo), *plain)
        script = folder / "ssh"
        script.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n', errors="surrogateescape")
        script.chmod(0o700)
        return str(script)

    def _watch(self) -> None:
        self._loop.after(_POLL_SECONDS, self._watch)  # wakes the loop, which asks for a failure

    def failure(self) -> LaunchError | None:
        code = self._mpirun.process.poll()
        if code is None or not self._door.missing:
            return None
        self._mpirun.last_words()
        hosts = first_few([host.name for host in self._hosts]) or "the hosts of --mpi-args"
        text = f"mpirun exited with code {code} before {self.absent()} had started, on {hosts}"
        return LaunchError(text, code if code > 0 else 1)

    def absent(self) -> str:
        return list_ranks(self._door.missing)
