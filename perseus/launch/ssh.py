"""One agent for each host, on a pipe: directly on this host, and through ssh on the others."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from perseus import settings
from perseus.launch import host_keys
from perseus.launch.agent import PREAMBLE, python_command
from perseus.launch.agents import AgentHandle, Child, Starter
from perseus.launch.hosts import Host
from perseus.launch.plan import LaunchPlan
from perseus.quoting import first_few
from perseus.transport import interfaces
from perseus.transport.messages import Link

# All other variables go through the pipe, where `ps` does not show them.
_TO_START_PYTHON = ("LD_LIBRARY_PATH", "PYTHONHOME")
_ALIVE_CHECKS = 4
# So that the ranks, which can say more, notice a lost host before ssh does.
_SECONDS_AFTER_THE_RANKS = 8
# An old ssh counts milliseconds in 32 bits.
_MOST_SECONDS = 86400

_Result = TypeVar("_Result")


def is_remote(host: Host) -> bool:
    return bool(host.user) or not interfaces.is_this_host(host.name)


def plain_ssh(plan: LaunchPlan, user: str) -> list[str]:
    """What is the same for all hosts. OpenSSH has had each of these options since 3.8."""
    silence = settings.read_one(plan.environment(), "timeout") + _SECONDS_AFTER_THE_RANKS
    options = [
        "BatchMode=yes",
        f"ConnectTimeout={min(plan.seconds_to_connect, _MOST_SECONDS)}",
        f"ServerAliveInterval={min(math.ceil(silence / _ALIVE_CHECKS), _MOST_SECONDS)}",
        f"ServerAliveCountMax={_ALIVE_CHECKS}",
    ]
    flags = ["-T", "-x", *(word for option in options for word in ("-o", option))]
    flags += ["-p", str(plan.ssh_port)] if plan.ssh_port else []
    flags += ["-i", plan.ssh_identity_file] if plan.ssh_identity_file else []
    flags += ["-l", user] if user else []
    # By its path, since mpirun changes PATH.
    return [shutil.which("ssh") or "ssh", *flags]


def ssh_command(plan: LaunchPlan, host: Host) -> list[str] | None:
    """None for this host."""
    if not is_remote(host):
        return None
    ssh, *flags = plain_ssh(plan, host.user)
    return [ssh, *flags, *host_keys.options(ssh, [*flags, host.name])]


def for_each(hosts: Sequence[Host], function: Callable[[Host], _Result]) -> list[_Result]:
    with ThreadPoolExecutor(32) as threads:  # a name may take seconds to resolve
        return list(threads.map(function, hosts))


class SshStarter(Starter):
    def start(self, on_agent: Callable[[AgentHandle], None]) -> None:
        self._agents: list[AgentHandle] = []
        numbers = itertools.count()
        commands = for_each(self._plan.hosts, functools.partial(ssh_command, self._plan))
        for host, ssh in zip(self._plan.hosts, commands):
            ranks = list(itertools.islice(numbers, host.slots))
            agent = self.start_agent(host, ssh, ranks, self._cleanup)
            self._agents.append(agent)
            on_agent(agent)

    def start_agent(
        self, host: Host, ssh: list[str] | None, ranks: list[int], cleanup: contextlib.ExitStack
    ) -> AgentHandle:
        command = python_command(sys.executable, "perseus.launch.agent.main", "pipe")
        passed = []
        if ssh:
            needs = [
                f"{name}={os.environ[name]}" for name in _TO_START_PYTHON if name in os.environ
            ]
            command = [*ssh, host.name, shlex.join(["exec", "env", *needs, *command])]
        elif 0 in ranks:
            passed = [os.dup(0)]
            command.append(str(passed[0]))
        if self._plan.is_verbose:
            self._console.say(shlex.join(command))
        (their_input, ours_out), (ours_in, their_output) = os.pipe(), os.pipe()
        link = Link(self._loop, ours_in, ours_out, PREAMBLE)
        cleanup.callback(link.close)
        child = Child(
            self._loop, command, self._plan.environment(), (their_input, their_output), passed
        )
        if self._plan.is_verbose:
            child.on_words = self._console.pass_on
        variables = self._plan.forwarded() if ssh else {}
        agent = AgentHandle(link, ranks, host.name, variables, child.last_words)
        cleanup.callback(lambda: child.close(not (ssh and agent.is_abandoned)))
        return agent

    def absent(self) -> str:
        return "host " + first_few([each.name for each in self._agents if not each.hello])
