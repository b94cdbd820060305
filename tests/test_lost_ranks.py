"""A rank that dies, freezes or never comes is an error on the others, and is named."""

import os
import re
import signal
import sys
import time

import pytest
import torch

import perseus.torch.horovod as hvd
from support import launchers
from support.jobs import GLOO_HOSTS, MPI_HOSTS, MPI_RANKS, THREE_RANKS, TWO_RANKS
from support.processes import Processes
from support.training import OneOfTheRanks, network, sgd, train

DEADLINE = 30


def reduce_for_ever(steps=10**9):
    tensor = torch.zeros(2_000_000)
    for _ in range(steps):
        hvd.allreduce_(tensor)


def train_for_ever(steps=10**9):
    model, side = network(width=400), OneOfTheRanks()
    train(side, model, side.wrap(sgd(model), model), range(steps), width=400)


def error_of(work):
    with pytest.raises(hvd.HorovodInternalError) as error:
        work()
    with pytest.raises(hvd.HorovodInternalError):
        hvd.barrier()
    return str(error.value)


def lose(job, victim, number, work):
    """Returns the survivors' errors."""
    job.run(work, steps=1)  # torch imports for seconds at its first step
    job.start(range(job.size), error_of, work)
    time.sleep(0.5)
    os.kill(job.pid(victim), number)
    return job.collect([rank for rank in range(job.size) if rank != victim], DEADLINE)


@pytest.mark.parametrize(
    ("shape", "victim", "work"),
    [
        (THREE_RANKS, 0, reduce_for_ever),
        (THREE_RANKS, 2, train_for_ever),
        (GLOO_HOSTS, 0, train_for_ever),
        (GLOO_HOSTS, 2, reduce_for_ever),
        (GLOO_HOSTS, 3, reduce_for_ever),
    ],
)
def test_a_killed_rank(pools, shape, victim, work):
    job = pools[shape].configure()
    try:
        for error in lose(job, victim, signal.SIGKILL, work):
            assert re.search(f"rank {victim} .*is gone", error)
        job.hang_up().finish(DEADLINE)
    finally:
        job.kill()


@pytest.mark.parametrize(("shape", "victim"), [(MPI_RANKS, 2), (GLOO_HOSTS, 1), (MPI_HOSTS, 3)])
def test_a_frozen_rank(pools, shape, victim):
    job = pools[shape].configure(GLOO_TIMEOUT_SECONDS="2")
    try:
        for error in lose(job, victim, signal.SIGSTOP, reduce_for_ever):
            assert re.search(f"rank {victim} .*is frozen.*GLOO_TIMEOUT_SECONDS", error)
    finally:
        job.kill()


def test_ranks_that_wait_for_different_names(pools):
    def wait():
        with pytest.raises(hvd.MismatchError) as error:
            hvd.allreduce(torch.ones(1), name=["loss", "accuracy"][hvd.rank()])
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2
        return str(error.value)

    for error in pools[TWO_RANKS].configure(GLOO_TIMEOUT_SECONDS="2").run(wait):
        assert all(words in error for words in ("'loss'", "'accuracy'", "never submitted it"))


def test_ctrl_c_ends_a_wait(pools):
    def wait():
        handle = hvd.allreduce_async(torch.ones(1), name="late", op=hvd.Sum)
        with pytest.raises(KeyboardInterrupt):
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            hvd.synchronize(handle)

    job = pools[TWO_RANKS].configure()
    job.collect(job.start([0], wait), DEADLINE)
    late = job.start([1], lambda: hvd.allreduce(torch.ones(1), name="late", op=hvd.Sum).item())
    assert job.collect(late, DEADLINE) == [2]


@pytest.mark.parametrize("launcher", [launchers.perseusrun, launchers.mpirun])
def test_an_exception_on_one_rank_ends_the_job(launcher):
    script = """
import perseus.torch.horovod as hvd
hvd.init()
assert hvd.rank() == 0, "out of data"
hvd.barrier()
"""
    job = Processes(launcher(2, [sys.executable, "-c", script])).finish()
    assert any(job.codes)
    assert "out of data" in job.output
    assert re.search("rank 1 .*has shut down or exited", job.output)


def test_a_rank_that_exits_before_init():
    script = """
import os
if os.environ["HOROVOD_RANK"] == "0":
    import perseus.torch.horovod as hvd
    hvd.init()
"""
    job = Processes(launchers.perseusrun(2, [sys.executable, "-c", script])).finish()
    assert job.codes == [1]
    assert "rank 1 exited before the job had started" in job.output
