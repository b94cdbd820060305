"""Horovod's optimizer reads its options at each step, so scripts assign them."""

import pickle

import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from support.jobs import THREE_RANKS
from support.pool import on_every_rank


@pytest.fixture
def job(pools):
    return pools[THREE_RANKS].configure()


class Rounding(hvd.compression.Compressor):
    @staticmethod
    def compress(tensor):
        return tensor.round(), None

    @staticmethod
    def decompress(tensor, ctx):
        return tensor


def build(**options):
    weight = nn.Parameter(torch.zeros(2, 1))
    return hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), [("w", weight)], **options)


def applied(optimizer, gradients, is_sparse=False):
    """What a step applies, when each rank has its entry of `gradients`."""
    [weight] = optimizer.param_groups[0]["params"]
    weight.data.zero_()
    optimizer.zero_grad()
    row = nn.functional.embedding(torch.tensor([0]), weight, sparse=is_sparse)
    (row * gradients[hvd.rank()]).sum().backward()
    optimizer.step()
    return -weight[0].item()


@pytest.mark.parametrize("steps_before", [0, 2])
@on_every_rank
def test_op(steps_before):
    optimizer = build()
    assert [applied(optimizer, [1, 2, 6]) for _ in range(steps_before)] == [3] * steps_before
    for op, expected in ((hvd.Sum, 9), (hvd.Max, 6), (hvd.Min, 1), (hvd.Average, 3)):
        optimizer.op = op
        assert optimizer.op == op
        assert applied(optimizer, [1, 2, 6]) == expected


@on_every_rank
def test_gradient_predivide_factor():
    optimizer, tiny = build(), [2.0**-100] * 3
    assert applied(optimizer, tiny) == pytest.approx(2.0**-100, abs=0, rel=1e-6)
    optimizer.gradient_predivide_factor = 2.0**60
    assert optimizer.gradient_predivide_factor == 2.0**60
    assert applied(optimizer, [1, 2, 6]) == pytest.approx(3)
    assert applied(optimizer, tiny) == 0  # the factor shows only at the end of FP32's range


@on_every_rank
def test_a_sum_ignores_the_predivide_factor():
    optimizer = build(gradient_predivide_factor=4.0)
    optimizer.op = hvd.Sum
    assert applied(optimizer, [1, 2, 6]) == 9


@on_every_rank
def test_sparse_as_dense():
    optimizer, gradients = build(), [1.25, 2.25, 6.25]
    assert applied(optimizer, gradients, is_sparse=True) == pytest.approx(3.25)
    # Only what travels as a dense tensor is compressed.
    optimizer.sparse_as_dense, optimizer._compression = True, Rounding
    assert optimizer.sparse_as_dense
    assert applied(optimizer, gradients, is_sparse=True) == 3
    optimizer.sparse_as_dense, optimizer._compression = False, hvd.Compression.none
    assert applied(optimizer, gradients, is_sparse=True) == pytest.approx(3.25)


@pytest.mark.parametrize("steps_before", [0, 2])
@on_every_rank
def test_process_set(steps_before):
    optimizer, pair = build(), hvd.add_process_set([0, 2])
    assert [applied(optimizer, [1, 2, 6]) for _ in range(steps_before)] == [3] * steps_before
    optimizer.process_set = pair
    assert list(optimizer.process_set.ranks) == [0, 2]
    for _ in range(2):
        assert applied(optimizer, [1, 2, 6]) == (3.5 if pair.included() else 2)
    optimizer.process_set = hvd.global_process_set
    assert applied(optimizer, [1, 2, 6]) == 3
    hvd.remove_process_set(pair)


@on_every_rank
def test_compression():
    optimizer, fine = build(), 1.25 + 2**-14  # FP16 loses the last term
    for compression, expected in (
        (hvd.Compression.fp16, 1.25),
        (Rounding, 1),
        (hvd.Compression.none, fine),
    ):
        optimizer._compression = compression
        assert optimizer._compression is compression
        assert applied(optimizer, [fine] * 3) == pytest.approx(expected)


@on_every_rank
def test_a_copy_has_what_was_assigned():
    optimizer = build()
    optimizer.op, optimizer._compression = hvd.Sum, hvd.Compression.fp16
    twin = pickle.loads(pickle.dumps(optimizer))
    assert applied(twin, [1.25 + 2**-14] * 3) == pytest.approx(3.75)
