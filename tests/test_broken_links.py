"""A link that breaks is resumed, or ends the job with the names of both ends. None hangs."""

import contextlib
import re
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch

import perseus
import perseus.torch.horovod as hvd
from perseus.errors import StartError
from perseus.failure import FailureKind
from perseus.transport import tcp
from support import launchers
from support.hosts import Network
from support.pool import Pool
from support.processes import Processes

DEADLINE = 40
EVERYONE = range(3)
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def network():
    """Of its own, since the faults would strike the idle pools too."""
    with Network("links", 3) as network:
        yield network


@pytest.fixture
def start(network):
    def start(transport, timeout):
        launcher = launchers.mpirun_on_hosts if transport == "mpi" else launchers.by_hand_on_hosts
        job = Pool(3, lambda command: launcher(network, EVERYONE, command))
        cleanup.callback(job.kill)
        job.configure(PERSEUS_TRANSPORT=transport, GLOO_TIMEOUT_SECONDS=str(timeout))
        job.run(check_sums, 1)
        return job

    with contextlib.ExitStack() as cleanup:
        yield start


def check_sums(steps, count=500_000, process_set=hvd.global_process_set):
    ranks = process_set.ranks
    for step in range(steps):
        base = (torch.arange(count) + step).remainder(1009).float()
        total = hvd.allreduce(base * (hvd.rank() + 1), op=hvd.Sum, process_set=process_set)
        assert torch.equal(total, base * (sum(ranks) + len(ranks)))


def check_sums_until(path):
    while not hvd.broadcast_object(path.exists()):
        check_sums(1)


def failure_of_sums(ranks):
    process_set = hvd.add_process_set(ranks) if ranks else hvd.global_process_set
    with pytest.raises(hvd.HorovodInternalError) as error:
        check_sums(10**9, process_set=process_set) if process_set.included() else hvd.barrier()
    return error.value.failure


def assert_names_ranks_1_and_2(failures):
    for failure in failures:
        ends = re.match(r"(.*?) is cut off from (.*?):", failure.text)
        assert ends and set(ends.groups()) == {"rank 1 on host beta", "rank 2 on host gamma"}, (
            failure
        )
        assert ends[1].startswith(f"rank {failure.rank} on host {failure.host}")


def test_resets_and_an_outage_cost_nothing_but_time(network, start, tmp_path):
    job = start("tcp", 8)
    job.start(EVERYONE, check_sums_until, tmp_path / "over")
    for host in network.hosts * 3:
        time.sleep(0.15)
        assert host.reset_connections() > 0
    with network.hosts[2].cut_off():
        time.sleep(2)
        network.hosts[2].reset_connections()  # of which the other ends hear nothing
    (tmp_path / "over").touch()
    job.collect(EVERYONE, DEADLINE)
    job.run(check_sums, 2)
    assert all(job.run(lambda: perseus.stats().reconnects)[1:])
    job.hang_up().succeed(DEADLINE)


def test_a_host_that_cannot_be_called_fails_the_start(network, start):
    def restart():
        hvd.shutdown()
        with mock.patch.object(tcp, "_SECONDS_TO_CONNECT", 0.5), pytest.raises(StartError) as error:
            hvd.init()
        return str(error.value)

    job, only_syn = start("tcp", 20), "u8 0x02 0xff at 33"
    with network.hosts[0].dropping(f"ip dst {network.hosts[2].address} match {only_syn}"):
        errors = job.collect(job.start(EVERYONE, restart), DEADLINE)
    assert all(re.search("cannot reach rank 2 on port .* firewall", each) for each in errors)


@SLOW
def test_connections_are_made_through_a_queue_of_more_than_a_second(network, start):
    fill_queue = f"""
import itertools, socket, time
senders = [socket.socket(type=socket.SOCK_DGRAM) for _ in range(8)]  # each has its own buffer
start = time.monotonic() - 1.4
for count, sender in enumerate(itertools.cycle(senders)):
    time.sleep(max(start + count * 1042 * 8 / 800e3 - time.monotonic(), 0))
    sender.sendto(bytes(1000), ("{network.hosts[0].address}", 9))
"""
    job, host = start("tcp", 60), network.hosts[1]
    with host.slowed("800kbit", "2kb", "5s"), contextlib.ExitStack() as cleanup:
        cleanup.callback(Processes([host.command(sys.executable, "-c", fill_queue)]).stop)
        time.sleep(1)
        host.reset_connections()
        started = time.monotonic()
        job.collect(job.start(EVERYONE, check_sums, 1, 10), 90)
        assert time.monotonic() - started > 3


def test_a_connection_that_swallows_its_packets_is_replaced(network, start):
    job, host = start("tcp", 20), network.hosts[1]
    table = subprocess.check_output(host.command("ss", "-Htn", "state", "established"), text=True)
    ends = [re.findall(r":(\d+)(?:\s|$)", line) for line in table.splitlines()]
    with host.dropping(
        *(f"ip sport {own} 0xffff match ip dport {far} 0xffff" for own, far in ends)
    ):
        job.collect(job.start(EVERYONE, check_sums, 3), DEADLINE)


@pytest.mark.parametrize(
    ("transport", "ranks"),
    [
        ("tcp", None),
        ("gloo", [1, 2]),
        pytest.param("mpi", None, marks=pytest.mark.oldest),
        pytest.param("tcp", [1, 2], marks=SLOW),
        pytest.param("gloo", None, marks=SLOW),
        pytest.param("mpi", [1, 2], marks=SLOW),
    ],
)
def test_a_cut_between_two_hosts_without_rank_0(network, start, transport, ranks):
    job = start(transport, 3)
    job.start(EVERYONE, failure_of_sums, ranks)
    time.sleep(0.3)
    with network.hosts[1].dropping(f"ip dst {network.hosts[2].address}"):
        failures = job.collect(EVERYONE, 3 + 10)
    assert_names_ranks_1_and_2(failures)
    for failure in failures:
        assert failure.kind is FailureKind.SILENT
        assert "no progress for 3 s (GLOO_TIMEOUT_SECONDS)" in failure.text


@pytest.mark.parametrize("transport", ["gloo", "mpi"])
def test_a_reset_of_another_librarys_connection(network, start, transport):
    job = start(transport, 3)
    with network.hosts[1].slowed():
        job.start(EVERYONE, failure_of_sums, None)
        time.sleep(0.5)
        assert network.hosts[1].reset_connections(f"and dst {network.hosts[2].address}") > 0
        assert_names_ranks_1_and_2(job.collect(EVERYONE, DEADLINE))


@pytest.mark.parametrize(
    "transport", ["tcp", *(pytest.param(x, marks=SLOW) for x in ("gloo", "mpi"))]
)
def test_a_slow_link_is_no_broken_one(network, start, transport):
    job = start(transport, 3)
    with network.hosts[1].slowed():
        started = time.monotonic()
        job.run(check_sums, 1, 800_000)
        assert time.monotonic() - started > 3
