"""A rank that dies, freezes or never comes is an error on the others, and is named."""

import contextlib
import os
import re
import signal
import time

import pytest
import torch

import perseus.torch.horovod as hvd
from support import launchers, warm
from support.jobs import MPI_HOSTS, MPI_RANKS, TCP_HOSTS, THREE_RANKS, TWO_RANKS
from support.processes import Processes, alarm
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
        (TCP_HOSTS, 0, train_for_ever),
        (TCP_HOSTS, 2, reduce_for_ever),
        (TCP_HOSTS, 3, reduce_for_ever),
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


@pytest.mark.parametrize(("shape", "victim"), [(MPI_RANKS, 2), (TCP_HOSTS, 1), (MPI_HOSTS, 3)])
def test_a_frozen_rank(pools, shape, victim):
    job = pools[shape].configure(GLOO_TIMEOUT_SECONDS="2")
    try:
        for error in lose(job, victim, signal.SIGSTOP, reduce_for_ever):
            assert re.search(f"rank {victim} .*is frozen.*GLOO_TIMEOUT_SECONDS", error)
    finally:
        job.kill()


@pytest.mark.parametrize("fault", ["killed", "frozen", "cut off"])
def test_a_rank_that_is_lost_with_a_transfer_half_done(pools, get_network, fault):
    job, host = pools[TCP_HOSTS].configure(GLOO_TIMEOUT_SECONDS="2"), get_network().hosts[1]
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(job.kill)
        cleanup.enter_context(host.slowed())
        job.start(range(job.size), error_of, reduce_for_ever)
        time.sleep(1)
        if fault == "cut off":
            cleanup.enter_context(host.cut_off())
        else:
            os.kill(job.pid(1), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        for error in job.collect([0, 2, 3], DEADLINE):
            assert re.search("rank 1 on host beta is (gone|frozen or cut off)", error)
        job.collect(job.start([0, 2, 3], hvd.shutdown), DEADLINE)


@pytest.mark.parametrize("shape", [THREE_RANKS, TCP_HOSTS], ids=["one host", "hosts"])
def test_ranks_that_wait_for_different_names(pools, shape):
    def wait():
        hvd.broadcast(torch.ones(2, 3), 0)
        hvd.allreduce(torch.ones(1), name="before")
        with pytest.raises(hvd.MismatchError) as error:
            hvd.allreduce(torch.ones(1), name="accuracy" if hvd.rank() == 1 else "loss")
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == hvd.size()
        return str(error.value)

    job = pools[shape].configure(GLOO_TIMEOUT_SECONDS="4")
    errors = job.run(wait)
    report = job.printed().rpartition("waiting for different operations")[2]
    most = "ranks 0, 2" if job.size == 3 else "ranks 0, 2-3"
    for text in [report, *errors]:
        assert f"'loss': submitted by {most}; not by rank 1" in text
        assert f"'accuracy': submitted by rank 1; not by {most}" in text
        assert re.search(
            r"rank 1: .*\(broadcast of float32 \[2, 3\]\); 'before' \(allreduce\); 'accuracy'", text
        )


def test_ctrl_c_ends_a_wait(pools):
    def wait():
        handle = hvd.allreduce_async(torch.ones(1), name="late", op=hvd.Sum)
        with pytest.raises(KeyboardInterrupt), alarm(signal.default_int_handler, 0.1):
            hvd.synchronize(handle)

    job = pools[TWO_RANKS].configure()
    job.collect(job.start([0], wait), DEADLINE)
    late = job.start([1], lambda: hvd.allreduce(torch.ones(1), name="late", op=hvd.Sum).item())
    assert job.collect(late, DEADLINE) == [2]


def interrupted(work):
    with pytest.raises(KeyboardInterrupt):
        work()


@pytest.mark.parametrize(
    ("shape", "work"),
    [(TWO_RANKS, reduce_for_ever), (TWO_RANKS, hvd.shutdown), (TCP_HOSTS, hvd.shutdown)],
)
def test_ctrl_c_ends_a_wait_for_a_frozen_rank(pools, shape, work):
    job = pools[shape].configure()
    try:
        if work is reduce_for_ever:
            job.start([1], reduce_for_ever)
        else:
            os.kill(job.pid(1), signal.SIGSTOP)
        job.start([0], interrupted, work)
        time.sleep(0.5)
        os.kill(job.pid(1), signal.SIGSTOP)
        os.kill(job.pid(0), signal.SIGINT)
        job.collect([0], DEADLINE)
    finally:
        job.kill()


def run_script(launcher, script, **variables):
    start = "import os, threading, time, torch, perseus.torch.horovod as hvd\nhvd.init()\n"
    return Processes(launcher(2, [warm.python(), "-c", start + script]), **variables).finish(
        DEADLINE + 30
    )


def test_an_exception_is_heard_at_once_though_a_thread_keeps_the_process():
    script = """
if hvd.rank() == 1:
    threading.Timer(6, print, ["the thread ends"]).start()
    raise OSError("out of data")
hvd.barrier()
"""
    job = run_script(launchers.perseusrun, script)
    assert re.search("(?s)rank 1 [^\n]*exited, after an exception.*the thread ends", job.output)
    assert re.search("(?s)the job failed: rank 1 on host .* code 1.*out of data", job.output)


@pytest.mark.parametrize("launcher", [launchers.perseusrun, launchers.mpirun])
def test_rank_0_may_finish_long_after_the_others(launcher):
    job = run_script(launcher, "if hvd.rank() == 0: time.sleep(4); print('saved')")
    assert "saved" in job.succeed()


def test_an_exit_with_work_in_flight_and_a_thread_that_waits():
    script = """
def wait():
    try:
        hvd.allreduce(torch.ones(1), name=f"never {hvd.rank()}")
    except hvd.HorovodInternalError:
        pass
threading.Thread(target=wait, daemon=True).start()
for index in range(20 + hvd.rank()):
    hvd.allreduce_async(torch.ones(1_000_000))
"""
    run_script(launchers.perseusrun, script).succeed()


def test_a_rank_that_exits_before_init():
    script = """
import os
if os.environ["HOROVOD_RANK"] == "0":
    import perseus.torch.horovod as hvd
    hvd.init()
"""
    job = Processes(launchers.perseusrun(2, [warm.python(), "-c", script])).finish()
    assert job.codes == [1]
    assert "rank 1 exited before the job had started" in job.output
    assert "the job failed: rank 1 on host" in job.output


@pytest.mark.parametrize("launcher", [launchers.perseusrun, launchers.mpirun])
def test_a_rank_that_freezes_after_the_last_collective(launcher):
    script = "hvd.barrier()\nif hvd.rank() == 1: os.kill(os.getpid(), 19)\ntime.sleep(1)"
    job = run_script(launcher, script, GLOO_TIMEOUT_SECONDS="2")
    assert any(job.codes) and re.search("at shutdown: rank 1 .* is frozen", job.output)
