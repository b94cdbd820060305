"""Tensors with more bytes, and more elements, than 32 signed bits can count."""

import pytest
import torch

import perseus.torch.horovod as hvd
from support import launchers
from support.jobs import TWO_RANKS, Shape

PERIOD = 101  # a prime, so that a piece at the wrong offset shows
ROWS = 2**31 // PERIOD + 1000


def assert_every_row_is(tensor, row):
    for part in tensor.split(1 << 10):  # small, so that the copies need no fresh pages
        assert torch.equal(part.view(-1)[:PERIOD], row)
        assert part[1:].numpy().tobytes() == part[:-1].numpy().tobytes()


def use_a_huge_tensor():
    row = torch.arange(PERIOD, dtype=torch.uint8)
    tensor = (row + hvd.rank()).repeat(ROWS, 1)
    hvd.allreduce_(tensor, op=hvd.Sum)
    assert_every_row_is(tensor, 2 * row + 1)

    tensor -= hvd.rank()
    hvd.broadcast_(tensor, root_rank=1)
    assert_every_row_is(tensor, 2 * row)

    if hvd.rank() == 1:
        tensor = row.repeat(3, 1)
    gathered = hvd.allgather(tensor)
    assert len(gathered) == ROWS + 3
    assert_every_row_is(gathered[:ROWS], 2 * row)
    assert_every_row_is(gathered[ROWS:], row)


@pytest.mark.large
@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        TWO_RANKS,
        Shape(launchers.by_hand_on_hosts, (0, 1)),
        Shape(launchers.mpirun_on_hosts, (0, 1)),
    ],
    ids=["shared memory", "TCP", "MPI"],
)
def test_over_two_gibibytes(pools, shape):
    job = pools[shape].configure()
    job.run(use_a_huge_tensor)
    job.hang_up().succeed()
