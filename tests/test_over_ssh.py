"""Jobs that perseusrun has started on several hosts, and what others can do to them."""

import contextlib
import functools
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import perseus.torch.horovod as hvd
from perseus.rendezvous.kv_client import socket_path
from support import launchers, ssh, warm
from support.pool import Pool
from support.training import compare_with_one_process, network, sgd, train


@contextlib.contextmanager
def job_over_ssh(cluster, *options):
    variables = map("=".join, cluster.variables().items())
    launcher = [
        "env",
        *variables,
        sys.executable,
        "-m",
        "perseus.launch",
        "-p",
        ssh.PORT,
        "-i",
        cluster.key,
    ]
    pool = Pool(
        3, lambda command: [cluster.hosts[0].command(*launcher, "-np", 3, *options, *command)]
    )
    try:
        yield pool.configure(PERSEUS_ALLREDUCE_DTYPE="1")
        pool.hang_up().succeed()
    finally:
        pool.kill()


def program(side):
    model = network()
    return train(side, model, side.wrap(sgd(model), model))


def test_mpi(cluster):
    launchers.require_mpirun()
    with job_over_ssh(cluster, "--mpi", "--network-interface", "eth0", "-H", "alpha,beta:2") as job:
        assert "3 ranks on 2 hosts; transport shared memory and MPI" in job.printed()
        compare_with_one_process(job, program)


def listening_ports():
    """On a rank: its own."""
    lines = subprocess.check_output(["ss", "-Hltnp"], text=True).splitlines()
    addresses = [line.split()[3].rpartition(":") for line in lines if f"pid={os.getpid()}," in line]
    return [(address, int(port)) for address, _, port in addresses]


def pester():
    """On a rank: calls at its own ports, and at its agent's socket."""
    dice, total = random.Random(0), hvd.allreduce_async(torch.ones(2_000_000), op=hvd.Sum)
    with contextlib.ExitStack() as calls:
        path = calls.enter_context(socket_path(Path(os.environ["PERSEUS_AGENT_DIR"])))
        for target in [path, *listening_ports()]:
            for words in (
                b"",
                b"x",
                b"GET / HTTP/1.1\r\n\r\n",
                b"\xff" * 100_000,
                dice.randbytes(500),
            ):
                call = calls.enter_context(
                    socket.socket(socket.AF_UNIX if target == path else socket.AF_INET)
                )
                call.settimeout(0.05)
                call.connect(target)
                with contextlib.suppress(OSError):
                    call.sendall(words)
        assert hvd.synchronize(total).unique() == 3
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 3
    assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 3


def test_tcp_beside_strangers_and_a_second_job(cluster):
    start = functools.partial(job_over_ssh, cluster, "-H")
    with start("10.77.1.2:2,10.77.1.3") as job, start("beta,gamma:2") as other:
        assert "3 ranks on 2 hosts; transport shared memory and TCP" in job.printed()
        assert job.run(lambda: (hvd.local_size(), socket.gethostname())) == [
            (2, "beta"),
            (2, "beta"),
            (1, "gamma"),
        ]
        # Only those of the streams are left, on the network that -H has named.
        assert {address for ports in job.run(listening_ports) for address, _ in ports} == {
            "10.77.1.2",
            "10.77.1.3",
        }
        job.run(pester)
        for each in (
            job,
            other,
            job.configure(PERSEUS_ALLREDUCE_DTYPE="1", PERSEUS_MASTER_PORT="7000"),
        ):
            compare_with_one_process(each, program)


def test_a_taken_port_is_named(cluster):
    command = [warm.python(), "-c", "import perseus.torch.horovod as hvd; hvd.init()"]
    job = cluster.perseusrun(
        "-np", 2, "-H", "alpha,beta", *command, PERSEUS_MASTER_PORT=str(ssh.PORT)
    )
    assert job.finish(60).codes == [1]
    assert "PERSEUS_MASTER_PORT is 2222, which cannot be used: Address already in use" in job.output


@pytest.mark.parametrize(
    ("hosts", "ports"), [("localhost:2", set()), ("127.0.0.1,127.0.0.2", {"127.0.0.1"})]
)
def test_one_machine_needs_only_loopback_and_a_small_dev_shm(cluster, hosts, ports):
    def reduce():
        assert hvd.allreduce(torch.ones(20_000_000), op=hvd.Sum).max() == 2
        assert not os.listdir("/dev/shm")
        return hvd.cross_size(), {address for address, _ in listening_ports()}

    confine = ["sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "sh"]
    launcher = [*confine, sys.executable, "-m", "perseus.launch", "-np", 2, "-H", hosts]
    job = Pool(2, lambda command: [cluster.hosts[0].command(*launcher, *command)])
    assert job.configure().run(reduce) == [(1 + len(ports), ports)] * 2
    job.hang_up().succeed()
