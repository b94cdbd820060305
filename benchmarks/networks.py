"""Hosts that are network namespaces, with their links. Each network yields a `Starter`."""

from __future__ import annotations

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from launching import Starter, launch
from support import hosts, launchers

SITE_MEGABITS, SITE_DELAY_MS = 100, 20  # each way
SITE_LINK = f"{SITE_MEGABITS} Mbit/s with {SITE_DELAY_MS} ms of delay each way"


def _starter(network: hosts.Network) -> Starter:
    """All hosts get equally many ranks."""

    def start(ranks: int, command: list[str]) -> list[str]:
        variables = [f"MASTER_ADDR={network.hosts[0].address}", "GLOO_SOCKET_IFNAME=eth0"]
        host_of_rank = [len(network.hosts) * rank // ranks for rank in range(ranks)]
        [line] = launchers.mpirun_on_hosts(network, host_of_rank, ["env", *variables, *command])
        return list(line)

    return start


def _run(host: hosts.Host, command: str) -> None:
    subprocess.run(host.command(*command.split()), check=True)


def _limit_sending(host: hosts.Host, link: str, rate: str, burst: str) -> None:
    _run(host, f"tc qdisc add dev {link} root tbf rate {rate} burst {burst} latency 50ms")


@contextlib.contextmanager
def unlimited_hosts() -> Iterator[Starter]:
    """Two, as fast as the kernel."""
    with hosts.Network(hosts=2) as network:
        yield _starter(network)


@contextlib.contextmanager
def two_hosts() -> Iterator[Starter]:
    """With the links eth0 and eth1, at 1 Gbit/s each."""
    with hosts.Network(hosts=2) as network:
        for host in network.hosts:
            for link in host.addresses:
                _limit_sending(host, link, "1gbit", "256kb")
        yield _starter(network)


@contextlib.contextmanager
def switched_hosts(count: int, megabits: int) -> Iterator[Starter]:
    """Many can send to one, so eth0 is limited both ways. The bucket holds 2 ms of traffic."""
    with hosts.Network(hosts=count) as network, contextlib.ExitStack() as limits:
        for host in network.hosts:
            limits.enter_context(host.slowed(f"{megabits}mbit", f"{max(megabits // 4, 256)}kb"))
        yield _starter(network)


@contextlib.contextmanager
def two_sites() -> Iterator[Starter]:
    """Two hosts whose only link is a delay line."""
    ends = ("near", "far")
    program = [sys.executable, str(Path(__file__).with_name("delay_line.py"))]
    with hosts.Network(hosts=2) as network:
        first = network.hosts[0]
        command = first.command(*program, str(SITE_DELAY_MS), *ends)
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as line:
            if not (line.stdout and line.stdout.readline()):
                raise SystemExit("the link between sites needs /dev/net/tun")
            for host, end in zip(network.hosts, ends):
                for link in host.addresses:
                    _run(host, f"ip link delete {link}")
                _run(first, f"ip link set {end} netns {host.namespace}")
                _run(host, f"ip link set {end} name eth0 up")
                _run(host, f"ip address add {host.address}/24 dev eth0")
                _limit_sending(host, "eth0", f"{SITE_MEGABITS}mbit", "32kb")
            yield _starter(network)


def probe(start: Starter) -> str:
    """What a plain TCP connection finds between two hosts."""
    [row] = launch(start, 2, "probe_rank.py", [], deadline=60)
    text = f"TCP measured a round trip of {row['ms']:.1f} ms, and {row['Mbit/s']:.1f} Mbit/s."
    print(text, file=sys.stderr, flush=True)
    return text
