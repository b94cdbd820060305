"""A job that is stopped and continued as a whole has not waited meanwhile, by any of its clocks."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import perseus.torch.horovod as hvd
from perseus.failure import FailureKind
from perseus.runtime import current
from support import gpu
from support.elastic import ElasticJob, loopbacks
from support.jobs import MPI_HOSTS, TCP_HOSTS, THREE_RANKS
from support.processes import clean_environment, marked_processes, wait_until

LIMIT = 3
IMPATIENT = {
    "GLOO_TIMEOUT_SECONDS": str(LIMIT),
    "HOROVOD_STALL_CHECK_TIME_SECONDS": str(LIMIT),
    "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": str(LIMIT),
}


def send(number, pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def suspend(pids):
    """For longer than every limit. They wake one by one, in this order."""
    try:
        for pid in pids:
            send(signal.SIGSTOP, pid)
        time.sleep(LIMIT + 0.5)
    finally:
        for pid in pids:
            send(signal.SIGCONT, pid)
            time.sleep(0.3 / len(pids))


def pids_of(job):
    return [job.pid(rank) for rank in range(job.size)]


def sum_ones(count=1):
    current.job().comms.world.channel.limit_waits(LIMIT)
    try:
        return hvd.allreduce(torch.ones(count), op=hvd.Sum, name="sum").unique().tolist()
    finally:
        current.job().comms.world.channel.limit_waits(math.inf)


@pytest.mark.parametrize(
    ("shape", "order"),
    [
        (THREE_RANKS, 1),
        pytest.param(THREE_RANKS, -1, marks=pytest.mark.slow),
        pytest.param(MPI_HOSTS, -1, marks=pytest.mark.slow),
    ],
)
def test_while_ranks_wait_for_a_busy_one(pools, shape, order):
    def wait():
        job.start(range(job.size - 1), sum_ones)
        time.sleep(0.2)
        suspend(pids_of(job)[::order])
        time.sleep(0.2)
        job.start([job.size - 1], sum_ones)
        assert job.collect(range(job.size)) == [[job.size]] * job.size

    job = pools[shape].configure(**IMPATIENT)
    assert "perseus:" not in job.printed_by(wait)


@pytest.mark.slow
def test_while_all_ranks_wait_for_different_things(pools, tmp_path):
    """A second thread ends the stall, once the job has been resumed."""

    def wait_crosswise():
        first, second = ("a", "b") if hvd.rank() else ("b", "a")

        def reduce_later():
            (tmp_path / f"waiting {hvd.rank()}").touch()
            assert wait_until((tmp_path / "resumed").exists, 60)
            return hvd.allreduce(torch.ones(1), name=second).item()

        with ThreadPoolExecutor(1) as thread:
            late = thread.submit(reduce_later)
            return hvd.allreduce(torch.ones(1), name=first).item(), late.result()

    def wait():
        job.start(range(job.size), wait_crosswise)
        assert wait_until(lambda: len(list(tmp_path.iterdir())) == job.size, 60)
        time.sleep(0.2)
        suspend(pids_of(job))
        time.sleep(0.3)
        (tmp_path / "resumed").touch()
        assert job.collect(range(job.size)) == [(1, 1)] * job.size

    job = pools[THREE_RANKS].configure(**IMPATIENT)
    assert "perseus:" not in job.printed_by(wait)


@pytest.mark.parametrize("transport", ["tcp", pytest.param("gloo", marks=pytest.mark.slow)])
def test_in_the_middle_of_a_transfer_between_hosts(pools, get_network, transport):
    job = pools[TCP_HOSTS]
    job.configure(**IMPATIENT, PERSEUS_ALLREDUCE_DTYPE="1", PERSEUS_TRANSPORT=transport)
    job.forget_job()
    with get_network().hosts[1].slowed():
        job.start(range(job.size), sum_ones, 200_000)
        time.sleep(0.3)
        suspend(pids_of(job)[::-1])
        assert job.collect(range(job.size)) == [[job.size]] * job.size


@pytest.mark.slow
def test_in_the_middle_of_a_collective_of_nccl(pools):
    def sum_slowly():
        gpu.set_stand_in(hold_ms=1500 if hvd.rank() == 0 else 0)
        return sum_ones()

    job = pools[THREE_RANKS].configure(**IMPATIENT, **gpu.variables())
    job.run(sum_ones)
    job.start(range(job.size), sum_slowly)
    job.forget_job()
    time.sleep(0.5)
    suspend(pids_of(job)[::-1])
    assert job.collect(range(job.size)) == [[job.size]] * job.size
    job.run(gpu.set_stand_in, hold_ms=0)


@pytest.mark.slow
def test_a_rank_that_does_not_wake_is_named_in_time(pools):
    def fail():
        with pytest.raises(hvd.HorovodInternalError) as error:
            hvd.barrier()
        return error.value.failure

    job = pools[THREE_RANKS].configure(GLOO_TIMEOUT_SECONDS=str(LIMIT))
    try:
        job.start([0, 1], fail)
        send(signal.SIGSTOP, job.pid(2))
        suspend(pids_of(job)[:2])
        for failure in job.collect([0, 1], 2 * LIMIT):
            assert (failure.kind, failure.rank) == (FailureKind.SILENT, 2)
    finally:
        job.kill()


def test_the_launchers_loop():
    script = """
import os, signal, time
from perseus.transport.loop import Loop
loop, events = Loop(), []
loop.after(0.1, lambda: os.kill(os.getpid(), signal.SIGSTOP))
loop.after(1.0, lambda: events.append(time.monotonic()))
assert loop.run(lambda: events, 1.2)
print(events[0])
"""
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=clean_environment()) as child:
        os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        time.sleep(1.3)
        woken = time.monotonic()
        child.send_signal(signal.SIGCONT)
        assert float(child.communicate(timeout=30)[0]) > woken + 0.3


@pytest.mark.parametrize("with_launcher", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_while_an_elastic_job_regroups(tmp_path, with_launcher):
    """Worker 1 stops itself while it connects to worker 0, which so waits for it."""
    job = ElasticJob(tmp_path, (2, "step", 5, "SIGKILL"), (1, "linking", 1, "SIGSTOP"))
    flags = ["-np", 3, "--min-np", 2, "-H", ",".join(loopbacks(1, 1, 1))]
    job.start(*flags, GLOO_TIMEOUT_SECONDS=str(LIMIT))
    job.until(lambda: len(job.events("fault")) == 2)
    workers = sorted({each["pid"] for each in job.events("start") if each["worker"] != 2})
    others = set(marked_processes(str(tmp_path))) - set(workers) if with_launcher else ()
    suspend([*others, *workers])
    assert "is frozen" not in job.succeed(2)
