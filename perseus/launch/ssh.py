"""One agent for each host, on a pipe: directly on this host, and through ssh on the others."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from perseus import settings
from perseus.launch.agent import PREAMBLE, python_command
from perseus.launch.agents import AgentHandle, Child, Starter
from perseus.launch.hosts import Host
from perseus.launch.plan import LaunchPlan
from perseus.transport import interfaces
from perseus.transport.messages import Link

# All other variables go through the pipe, where `ps` does not show them.
_TO_START_PYTHON = ("LD_LIBRARY_PATH", "PYTHONHOME")
_ALIVE_CHECKS = 4
# So that the ranks, which can say more, notice a lost host before ssh does.
_SECONDS_AFTER_THE_RANKS = 8


def _would_ask_about_keys(options: Sequence[str], name: str) -> bool:
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        command = ["ssh", "-G", *options, name]
        config = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=5)
        return b"stricthostkeychecking ask" in config.stdout
    return False


def ssh_command(plan: LaunchPlan, host: Host) -> list[str] | None:
    """None for this host. Nobody can answer a prompt, so a new host's key is taken on trust."""
    if not host.user and interfaces.is_this_host(host.name):
        return None
    silence = settings.read_one(plan.environment(), "timeout") + _SECONDS_AFTER_THE_RANKS
    options = [
        "BatchMode=yes",
        f"ConnectTimeout={plan.seconds_to_connect}",
        f"ServerAliveInterval={math.ceil(silence / _ALIVE_CHECKS)}",
        f"ServerAliveCountMax={_ALIVE_CHECKS}",
    ]
    flags = ["-T", "-x", *(word for option in options for word in ("-o", option))]
    flags += ["-p", str(plan.ssh_port)] if plan.ssh_port else []
    flags += ["-i", plan.ssh_identity_file] if plan.ssh_identity_file else []
    flags += ["-l", host.user] if host.user else []
    if _would_ask_about_keys(flags, host.name):
        flags += ["-o", "StrictHostKeyChecking=accept-new"]
    # By its path, since mpirun changes PATH.
    return [shutil.which("ssh") or "ssh", *flags]


def ssh_commands(plan: LaunchPlan) -> list[list[str] | None]:
    with ThreadPoolExecutor(32) as threads:  # a name may take seconds to resolve
        return list(threads.map(lambda host: ssh_command(plan, host), plan.hosts))


class SshStarter(Starter):
    def start(self, on_agent: Callable[[AgentHandle], None]) -> None:
        self._agents: list[AgentHandle] = []
        numbers = itertools.count()
        for host, ssh in zip(self._plan.hosts, ssh_commands(self._plan)):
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
        return "host " + ", ".join(each.name for each in self._agents if not each.hello)
