"""PERSEUS_PERF_CHECK_N_STEPS"""

import re
import time

import pytest

import perseus.torch.horovod as hvd
from perseus.torch.reducer import stragglers
from support import gpu
from support.jobs import TCP_HOSTS, THREE_RANKS, TWO_RANKS
from support.training import OneOfTheRanks, network, sgd, train


def reports_of(job, seconds_of, steps_of=lambda rank: 20):
    def run():
        model, side = network(), OneOfTheRanks()
        optimizer = side.wrap(sgd(model), model)
        for count in (steps_of(hvd.rank()), 2):
            for step in range(count):
                time.sleep(seconds_of(hvd.rank(), step))
                train(side, model, optimizer, [step])
            hvd.join()

    pattern = r"step (\d+): rank (\d) on host (\S+), device (\S+), is slow"
    return re.findall(pattern, job.printed_by(job.run, run))


def test_a_slow_rank_is_named_and_one_that_pauses_now_and_then_is_not(pools):
    job = pools[TCP_HOSTS].configure(PERSEUS_PERF_CHECK_N_STEPS="10")
    reports = reports_of(
        job, lambda rank, step: 0.03 + 0.08 * (rank == 3) + 0.4 * (rank == 0 and step % 10 == 5)
    )
    assert reports == [("10", "3", "gamma", "cpu"), ("20", "3", "gamma", "cpu")]


def test_a_healthy_job_whose_ranks_join_at_different_steps(pools):
    job = pools[THREE_RANKS].configure(PERSEUS_PERF_CHECK_N_STEPS="3")
    assert reports_of(job, lambda rank, step: 0.03, lambda rank: 7 + 4 * rank) == []


@pytest.mark.gpu
def test_the_device_is_named(pools):
    job = pools[TWO_RANKS].configure(PERSEUS_PERF_CHECK_N_STEPS="8", **gpu.variables())
    [(_, rank, _, device)] = reports_of(job, lambda rank, step: 0.03 + 0.15 * rank, lambda rank: 8)
    assert rank == "1" and device.startswith("cuda:")


@pytest.mark.parametrize(
    ("times", "slow"),
    [
        ([(0.1, 0.1), (0.16, 0.2)], [1]),
        ([(0.1, 0.1), (0.1, 0.3)], []),
        ([(0.001, 0.001), (0.004, 0.004)], []),
        ([(0.01, 0.01), (0.1, 0.1), (0.1, 0.1)], []),
        ([(0.1, 0.1), (0.3, 0.3), (0.1, 0.1), (0.2, 0.2)], [1, 3]),
    ],
    ids=["one of two", "unsteady", "too little to matter", "one is quick", "half of them"],
)
def test_who_counts_as_slow(times, slow):
    assert [rank for rank, _ in stragglers.find(dict(enumerate(times)))] == slow
