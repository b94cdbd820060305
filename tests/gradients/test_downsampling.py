import numpy as np
import pytest
import torch

import perseus.torch.horovod as hvd
from support import gpu
from support.feed import Feed, assert_all_close, gradients_at
from support.jobs import MPI_HOSTS, TCP_HOSTS, THREE_RANKS, TWO_RANKS
from support.reference import widened

SHAPES = [(300, 1000), (7, 5, 3), (3,), (), (0, 4), (310, 1000)]
EXACT = {"PERSEUS_ALLREDUCE_DTYPE": "1"}
KINDS = {
    "2 ranks": (TWO_RANKS, {}),
    "TCP": (TCP_HOSTS, {}),
    "GPU, NCCL": (THREE_RANKS, gpu.variables(seed=11)),
}


def downsampling(turns, momentum=1):
    return {
        "PERSEUS_DOWNSAMPLE_N_ELEMENTS": str(turns),
        "PERSEUS_GRADIENT_MOMENTUM": str(momentum),
    }


def expected_gradients(shapes, steps, turns, momentum=1, whole=()):
    waiting = [np.zeros(shape).ravel() for shape in shapes]
    for step in range(steps):
        sent = []
        for rest, everyone in zip(waiting, gradients_at(step, shapes)):
            rest[:] = momentum * rest + everyone.mean(0).ravel()
            turn, due = step % turns, np.zeros(len(rest), bool)
            due[turn * len(rest) // turns : (turn + 1) * len(rest) // turns] = True
            due |= everyone.shape[1:] in whole
            sent.append(np.where(due, rest, 0).reshape(everyone.shape[1:]))
            rest[due] = 0
        yield sent


@pytest.mark.parametrize(("turns", "momentum"), [(2, 1), (4, 0.9), (8, 0)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_step_sends_the_next_part(pools, kind, turns, momentum):
    def train():
        feed = Feed(SHAPES)
        expected = expected_gradients(SHAPES, 10, turns, momentum, SHAPES[1:5] if turns > 4 else ())
        for found, wanted in zip(feed.train(range(10)), expected):
            assert_all_close(found, wanted)
        return feed.bits

    shape, variables = KINDS[kind]
    job = pools[shape].configure(**EXACT, **variables, **downsampling(turns, momentum))
    assert len(set(job.run(train))) == 1


def test_small_tensors_wait_too_if_they_are_much_of_the_model(pools):
    def train():
        shapes = [(100, 100), (30, 30)]
        for found, wanted in zip(Feed(shapes).train(range(9)), expected_gradients(shapes, 9, 8)):
            assert_all_close(found, wanted)

    pools[TWO_RANKS].configure(**downsampling(8)).run(train)


@pytest.fixture
def job(pools):
    return pools[TWO_RANKS].configure(**downsampling(4))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.01), (torch.float64, 1e-12)]
)
def test_other_types(job, dtype, tolerance):
    def train():
        found = Feed([(9, 5)], dtype).train(range(6))
        assert_all_close(found, list(expected_gradients([(9, 5)], 6, 4)), tolerance)

    job.run(train)


def test_ranks_whose_weights_lie_differently_in_memory(job):
    def train():
        feed = Feed([(6, 5)])
        if hvd.rank() == 1:
            feed.model[0].data = torch.zeros(5, 6).T
        assert_all_close(feed.train(range(6)), list(expected_gradients([(6, 5)], 6, 4)))

    job.run(train)


def test_a_parameter_that_is_seldom_used_loses_nothing_and_then_rests(job):
    def train():
        feed, total = Feed([(5,), (12,)]), 0
        for step in range(14):
            always, seldom = gradients_at(step, feed.shapes)
            is_used = step in (0, 4, 8)
            total += seldom.mean(0) * is_used
            found = feed.step([always, seldom if is_used else None])
        assert found[1] is None
        assert_all_close(feed.applied[1], total)

    job.run(train)


def test_two_backward_passes_in_a_step(job):
    def train():
        feed = Feed([(8, 3)])
        for step, (expected,) in enumerate(expected_gradients(feed.shapes, 6, 4)):
            feed.optimizer.zero_grad()
            for share in (0.25, 0.75):
                (share * feed.loss(gradients_at(step, feed.shapes))).backward()
            assert_all_close(widened(feed.model[0].grad), expected)
            feed.optimizer.step()

    job.run(train)


def test_a_part_of_zeros_is_not_taken_for_zero_grad(job):
    def train():
        feed, last_only = Feed([(4,)]), np.array([[0, 0, 0, 1.0]] * 2)
        for _ in range(4):
            feed.model.zero_grad(set_to_none=False)
            for _ in range(2):
                feed.loss([last_only]).backward()
            feed.optimizer.step()
        assert_all_close(feed.applied[0], [0, 0, 0, 8])

    job.run(train)


def test_a_step_that_the_program_mends_counts_once_for_the_other_parameters(job):
    def train():
        feed, ones = Feed([(4,), (4,)]), np.ones((2, 4))
        for step in range(12):
            feed.optimizer.zero_grad()
            feed.loss([ones * (step < 6), ones * (np.nan if step == 2 else 1)]).backward()
            feed.model[1].grad.nan_to_num_()
            feed.optimizer.step()
        assert_all_close(feed.applied[0], [6] * 4)
        assert np.isfinite(feed.applied[1]).all()

    job.run(train)


@pytest.mark.parametrize("turns", [2, 8])
def test_bytes_on_the_link(pools, get_network, turns):
    job = pools[MPI_HOSTS].configure(PERSEUS_ALLREDUCE_MODE="1", **downsampling(turns))
    host, count = get_network().hosts[1], 2_000_000

    def train():
        feed = Feed([(count,)])
        for _ in range(4):
            feed.step([np.ones((hvd.size(), 1))])

    sent = host.bytes_sent_by(job.run, train)["eth0"]
    assert sent / count / 4 == pytest.approx(2 / turns, rel=0.08)
