"""MPI moves a rank's bytes only while that rank calls it. No peer may hang on that."""

import contextlib
from pathlib import Path

import pytest
import torch

import perseus.torch.horovod as hvd
from support import stuck, warm
from support.jobs import MPI_HOSTS
from support.pool import Pool
from support.processes import Processes

DEADLINE = 40
# As on a slow link or a new connection: most of a message stays in MPI's own queue.
SMALL_BUFFERS = ["OMPI_MCA_btl_tcp_sndbuf=8192", "UCX_TCP_SNDBUF=8k"]


@contextlib.contextmanager
def congested_job(pools, *variables):
    start = ["env", *SMALL_BUFFERS, *variables]
    job = Pool(5, lambda command: pools.launch(MPI_HOSTS, [*start, *command]))
    try:
        yield job.configure()
        job.hang_up().succeed(DEADLINE)
    finally:
        job.kill()


@pytest.mark.parametrize("takes_turns", [0, 1])
def test_ranks_that_wait_for_their_neighbours_while_their_peers_wait_for_them(pools, takes_turns):
    def reduce():
        tensors = (torch.full([2_000_000], hvd.rank() + 1.0) for _ in range(12))
        return [hvd.allreduce_(each, op=hvd.Sum).unique().tolist() for each in tensors]

    with congested_job(pools, f"HOROVOD_MPI_THREADS_DISABLE={takes_turns}") as job:
        assert job.collect(job.start(range(5), reduce), DEADLINE) == [[[15]] * 12] * 5


@pytest.mark.parametrize("takes_turns", [0, 1])
def test_a_rank_whose_part_is_done_does_not_leave_bytes_in_mpis_queue(pools, tmp_path, takes_turns):
    """MPI reports a short send as done once it has copied it."""

    def work():
        for size in (1, 3000, 15_000, 20_011):
            assert hvd.broadcast(torch.full([size], hvd.rank() + 1.0), 0).sum() == size
            (tmp_path / f"{size} on {hvd.rank()}").touch()
            for rank in range(5):
                stuck.asleep(tmp_path / f"{size} on {rank}")

    with congested_job(pools, f"HOROVOD_MPI_THREADS_DISABLE={takes_turns}") as job:
        job.collect(job.start(range(5), work), DEADLINE)


def test_shutdown_ends_the_thread_that_calls_mpi(pools):
    def has_thread():
        return "perseus-mpi\n" in map(Path.read_text, Path("/proc/self/task").glob("*/comm"))

    job = pools[MPI_HOSTS].configure()
    assert all(job.run(has_thread))
    job.forget_job()
    assert not any(job.run(lambda: hvd.shutdown() or has_thread()))


def test_a_program_that_finalizes_mpi_itself(pools):
    script = """
import time, torch, perseus.torch.horovod as hvd
from mpi4py import MPI
hvd.init()
assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 5
MPI.Finalize()
time.sleep(0.2)
"""
    Processes(pools.launch(MPI_HOSTS, [warm.python(), "-c", script])).succeed(DEADLINE + 30)
