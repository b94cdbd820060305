"""How ranks find each other, beyond the launchers that the conformance tests use."""

import contextlib
import socket
import sys

import pytest
import torch
import torch.distributed as dist

import perseus.torch.horovod as hvd
from perseus.errors import SettingsError
from support import launchers
from support.jobs import MPI_HOSTS, MPI_RANKS, ONE_RANK, TCP_HOSTS, TWO_RANKS, Shape
from support.pool import environment
from support.processes import Processes

TORCHRUN_RANKS = Shape(launchers.torchrun, (0, 0))


def count_ranks():
    return hvd.allreduce(torch.ones(1), op=hvd.Sum).item()


def restart_with(**variables):
    hvd.shutdown()
    with environment(variables):
        hvd.init()
    return count_ranks()


def complaint_about(**variables):
    with pytest.raises(SettingsError) as error:
        restart_with(**variables)
    hvd.init()
    return str(error.value)


@pytest.mark.parametrize("use_ddp_launcher", ["", "1"])
def test_torchrun(pools, use_ddp_launcher):
    job = pools[TORCHRUN_RANKS].configure(PERSEUS_USE_DDP_LAUNCHER=use_ddp_launcher)
    assert job.run(count_ranks) == [2, 2]


def test_beside_the_users_own_process_group(pools):
    def use_both():
        with environment({"GLOO_SOCKET_IFNAME": "lo"}):
            dist.init_process_group("gloo")
        total = torch.tensor(restart_with())
        dist.all_reduce(total)
        dist.destroy_process_group()
        return total.item()

    assert pools[TORCHRUN_RANKS].configure().run(use_both) == [4, 4]


def test_beside_the_users_own_mpi_calls(pools):
    def use_both():
        from mpi4py import MPI

        handle = hvd.allreduce_async(torch.ones(1_000_000), op=hvd.Sum)
        assert MPI.COMM_WORLD.allgather(hvd.rank()) == list(range(5))
        return hvd.synchronize(handle).unique().item()

    assert pools[MPI_HOSTS].configure().run(use_both) == [5] * 5


def test_mpirun_wins_over_leftover_ddp_variables(pools):
    job = pools[MPI_RANKS].configure()
    assert job.run(restart_with, RANK="0", WORLD_SIZE="1") == [4] * 4


def test_perseusrun_needs_no_mpi(pools):
    assert pools[TWO_RANKS].configure().run(lambda: "mpi4py.MPI" in sys.modules) == [False, False]


@pytest.mark.parametrize(
    ("shape", "variables", "complaint"),
    [
        (TORCHRUN_RANKS, {"PERSEUS_USE_DDP_LAUNCHER": "0"}, "each rank would train alone"),
        (MPI_RANKS, {"PERSEUS_USE_DDP_LAUNCHER": "1"}, "RANK and WORLD_SIZE are not set"),
        (ONE_RANK, {"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR"),
        (ONE_RANK, {"RANK": "2", "WORLD_SIZE": "2"}, "RANK is 2; it must be below WORLD_SIZE"),
        (ONE_RANK, {"RANK": "x", "WORLD_SIZE": "2"}, "RANK is 'x'"),
    ],
)
def test_variables_that_do_not_fit_the_launcher(pools, shape, variables, complaint):
    assert all(
        complaint in each for each in pools[shape].configure().run(complaint_about, **variables)
    )


def test_a_launcher_from_another_mpi_than_mpi4pys():
    launchers.require_mpirun()
    script = [sys.executable, "-c", "import perseus.torch.horovod as hvd; hvd.init()"]
    rank = Processes([script], MV2_COMM_WORLD_SIZE="8").finish()
    assert "the launcher started 8 ranks, but MPI counts 1" in rank.output


@contextlib.contextmanager
def taken_on_rank_0(port):
    with socket.create_server(("", port)) if hvd.rank() == 0 else contextlib.nullcontext():
        yield


def test_a_master_port_that_is_taken(pools):
    def start():
        with taken_on_rank_0(6666):
            assert restart_with() == 4
            assert "PERSEUS_MASTER_PORT is 6666" in complaint_about(PERSEUS_MASTER_PORT="6666")
            assert restart_with(PERSEUS_MASTER_PORT="7777") == 4

    pools[TCP_HOSTS].configure().run(start)


@pytest.mark.parametrize("variable", ["PERSEUS_GLOO_NETWORK_INTERFACE", "GLOO_SOCKET_IFNAME"])
def test_each_transfer_spreads_over_the_interfaces_that_are_named(pools, get_network, variable):
    def reduce():
        hvd.allreduce(torch.ones(1_000_000))

    host = get_network().hosts[1]
    for names, shares in {"eth1": [0, 1], "eth0,eth1": [0.5, 0.5]}.items():
        job = pools[TCP_HOSTS].configure(**{variable: names})
        sent = host.bytes_sent_by(job.run, reduce).values()
        assert [each / sum(sent) for each in sent] == pytest.approx(shares, abs=0.05)
