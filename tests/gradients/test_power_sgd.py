import numpy as np
import pytest
import torch

import perseus.torch.horovod as hvd
from support import gpu
from support.feed import Feed, assert_all_close, gradients_at
from support.jobs import MPI_HOSTS, TCP_HOSTS, THREE_RANKS, TWO_RANKS

KINDS = {
    "2 ranks": (TWO_RANKS, {}),
    "TCP": (TCP_HOSTS, {}),
    "GPU, NCCL": (THREE_RANKS, gpu.variables(seed=12)),
}
LAYOUTS = pytest.mark.parametrize("layout", [1, 2], ids=["plain", "batched"])


def power_sgd(layout, rank=1, start=0):
    return {
        "AIAK_POWERSGD_COMPRESSION": str(layout),
        "AIAK_MATRIX_APPROXIMATION_RANK": str(rank),
        "AIAK_START_COMPRESS_ITER": str(start),
    }


class Reference:
    """Algorithms 1 and 2 of the paper. They are linear, so the mean stands for all ranks."""

    def __init__(self, rank, width):
        generator = torch.Generator().manual_seed(0)
        drawn = torch.randn((rank, width), generator=generator, device="cpu")
        self.q, self.error = np.array(drawn.tolist()).T, 0

    def compress(self, mean):
        matrix = mean + self.error
        p = np.linalg.qr(matrix @ self.q)[0]
        self.q = matrix.T @ p
        self.error = matrix - p @ self.q.T
        return p @ self.q.T


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_plain_follows_the_paper_from_the_start_step(pools, kind, rank):
    def train():
        feed = Feed([(40, 30), (30,), (24, 4, 3, 3), (3, 2), (0, 5)])
        references = {0: Reference(rank, 30), 2: Reference(rank, 36)}
        for step, found in enumerate(feed.train(range(7))):
            expected = [each.mean(0) for each in gradients_at(step, feed.shapes)]
            for index, reference in references.items() if step >= 2 else ():
                mean = expected[index]
                expected[index] = reference.compress(mean.reshape(len(mean), -1)).reshape(
                    mean.shape
                )
            assert_all_close(found, expected, 2e-4)
        return feed.bits

    shape, variables = KINDS[kind]
    job = pools[shape].configure(PERSEUS_ALLREDUCE_DTYPE="1", **variables, **power_sgd(1, rank, 2))
    assert len(set(job.run(train))) == 1


def test_batched_takes_a_buckets_matrices_of_one_width_as_one(pools):
    def train():
        feed, wide, narrow = Feed([(20, 40), (21, 10), (9, 40)]), Reference(2, 40), Reference(2, 10)
        for step, found in enumerate(feed.train(range(5))):
            first, second, third = (each.mean(0) for each in gradients_at(step, feed.shapes))
            stacked = wide.compress(np.vstack([first, third]))
            assert_all_close(found, [stacked[:20], narrow.compress(second), stacked[20:]], 2e-4)

    pools[TWO_RANKS].configure(**power_sgd(2, rank=2)).run(train)


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_what_is_left_out_arrives_later(pools, layout, dtype):
    def train():
        feed = Feed([(16, 12), (14, 12)], dtype)
        if hvd.rank() == 1:
            feed.model[0].data = torch.zeros(12, 16, dtype=dtype).T
        first, arrived = gradients_at(0, feed.shapes), [0, 0]
        for step in range(60):
            found = feed.step([each * (step == 0) for each in first])
            arrived = [total + more for total, more in zip(arrived, found)]
        tolerance = 0.05 if dtype is torch.bfloat16 else 1e-4
        assert_all_close(arrived, [each.mean(0) for each in first], tolerance)

    pools[TWO_RANKS].configure(**power_sgd(layout)).run(train)


@LAYOUTS
def test_gradients_of_zero_or_of_a_lower_rank_do_no_harm(pools, layout):
    def train():
        feed = Feed([(30, 20)])
        thin = np.outer(np.arange(30), np.cos(np.arange(20))) * np.ones((2, 1, 1))
        for factor in (0, 1, 0, 1e-20, 1e15):
            # A warm start may be at right angles to the gradient, which then comes a step late.
            found = feed.step([thin * factor])[0] + feed.step([thin * 0])[0]
            assert np.abs(found - thin[0] * factor).max() <= 1e-4 * max(factor, 1)

    pools[TWO_RANKS].configure(**power_sgd(layout, rank=3)).run(train)


@LAYOUTS
def test_bytes_on_the_link(pools, get_network, layout):
    job = pools[MPI_HOSTS].configure(**power_sgd(layout))

    def train():
        Feed([(1000, 1000)]).step([np.ones((hvd.size(), 1, 1))])

    assert get_network().hosts[1].bytes_sent_by(job.run, train)["eth0"] < 40_000
