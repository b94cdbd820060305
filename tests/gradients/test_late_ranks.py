"""No clock decides a result: a rank may be busy, or wait for the others somewhere else."""

import time

import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from support.jobs import MPI_RANKS, TWO_RANKS
from support.own_passes import HAS_SCALER, Ending
from support.training import compare_with_one_process, loss_of, matches_one_process, network, sgd

BUSY_SECONDS = 1.5  # longer than a backward pass waits at first


@pytest.fixture
def job(pools):
    return pools[TWO_RANKS].configure()


def be_busy(side, seconds=BUSY_SECONDS):
    if side.is_distributed and hvd.rank() == 0:
        time.sleep(seconds)


def train(side, how, busy_at, seconds=BUSY_SECONDS):
    model, ending = network(), Ending(how, side)
    optimizer = side.wrap(sgd(model), model)
    for step in range(busy_at + 2):
        if step == busy_at:
            be_busy(side, seconds)
        optimizer.zero_grad()
        ending.backward(side.mean(loss_of(model, step)))
        ending.step(model, optimizer)
    return ending.result(model)


@pytest.mark.parametrize(
    ("how", "busy_at"), [("clip norm", 0), ("clamp", 8), *[("GradScaler", 0)] * HAS_SCALER]
)
@matches_one_process
def test_a_busy_rank(side, how, busy_at):
    return train(side, how, busy_at)


def test_a_rank_that_is_busy_for_longer_than_the_timeout(pools):
    how = "GradScaler, clip norm" if HAS_SCALER else "clip norm"
    job = pools[TWO_RANKS].configure(GLOO_TIMEOUT_SECONDS="2")
    compare_with_one_process(job, lambda side: train(side, how, busy_at=8, seconds=3))


@matches_one_process
def test_a_reference_from_before_backward_has_the_average_beside_a_busy_rank(side):
    model, seen = network(), []
    optimizer = side.wrap(sgd(model), model)
    for step in range(3):
        optimizer.zero_grad(set_to_none=False)
        earlier = [each.grad for each in model.parameters() if each.grad is not None]
        if step == 2:
            be_busy(side)
        side.mean(loss_of(model, step)).backward()
        seen += [each.clone() for each in earlier]
        for grad in earlier:
            grad.clamp_(-0.02, 0.02)
        optimizer.step()
    return model.state_dict(), seen


def meet_in_mpi():
    from mpi4py import MPI

    return MPI.COMM_WORLD.allreduce(1)


def meet_in_perseus():
    return hvd.allreduce(torch.ones(()), op=hvd.Sum)


@pytest.mark.parametrize(
    ("shape", "meet"), [(MPI_RANKS, meet_in_mpi), (TWO_RANKS, meet_in_perseus)], ids=["MPI", "own"]
)
def test_ranks_with_no_pass_wait_in_a_collective_before_the_step(pools, shape, meet):
    def work():
        weight = nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1))
        for step in range(4):
            optimizer.zero_grad(set_to_none=False)  # torch cannot clip the values of no gradients
            if step % 2 == 0 or hvd.rank() == 0:
                weight.sum().backward()
            assert meet() == hvd.size()
            if step == 3:
                nn.utils.clip_grad_value_([weight], 0.125)
            optimizer.step()
        return weight.item()

    job = pools[shape].configure()
    # Short of the job's timeout, which would also end the wait.
    found = job.collect(job.start(range(job.size), work), seconds=45)
    assert found == [-2 - 1 / job.size - 0.125] * job.size
