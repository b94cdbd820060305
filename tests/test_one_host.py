"""The paths that an allreduce takes only inside a host: the eager one, and that of large data."""

import hashlib

import numpy as np
import pytest
import torch

import perseus.torch.horovod as hvd
from perseus.errors import MismatchError
from support.jobs import CONFORMANCE
from support.pool import on_every_rank
from support.reference import all_values, assert_rounded, bits, values

# Ranks that wait for each other in a loop come close enough together to be eager.
_ROUNDS = 30


@pytest.fixture(params=["2 ranks", "3 ranks, 12 lanes"])
def job(pools, request):
    shape, variables = CONFORMANCE[request.param]
    return pools[shape].configure(**variables)


def _in_a_row(reduce, tensors, **options):
    hvd.barrier()
    return [reduce(each, **options) for each in tensors]


@on_every_rank
def test_small_allreduces_in_a_row():
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        for shape in [(), (2, 7), (15,), (16384,)]:
            own = values(hvd.rank(), shape, dtype)
            everyone = all_values(hvd.size(), shape, dtype)
            mean = everyone.mean(0) if dtype.is_floating_point else np.trunc(everyone.mean(0))
            for op, expected in {
                hvd.Sum: everyone.sum(0),
                hvd.Max: everyone.max(0),
                None: mean,
            }.items():
                copies = [own.clone() for _ in range(4)]
                for result in _in_a_row(hvd.allreduce, copies, op=op):
                    assert_rounded(result, expected)
                assert all(bits(each) == bits(own) for each in copies)
                results = _in_a_row(hvd.allreduce_, copies, op=op, name="x")
                for result, given in zip(results, copies):
                    assert result is given
                    assert_rounded(result, expected)


@on_every_rank
def test_ranks_may_take_different_ways_to_one_allreduce():
    ways = [
        lambda x: hvd.allreduce_(x, op=hvd.Sum),
        lambda x: hvd.allreduce(torch.nn.Parameter(x, False), op=hvd.Sum),
        lambda x: hvd.synchronize(hvd.allreduce_async(x, op=hvd.Sum)),
        lambda x: hvd.allreduce(torch.stack([x, x], 1)[:, 0], op=hvd.Sum),
        lambda x: hvd.allreduce(torch._neg_view(-x), op=hvd.Sum),
    ]
    chosen = np.random.default_rng(hvd.rank()).choice(ways, 10 * _ROUNDS, p=[0.8, *[0.05] * 4])
    tensors = [torch.full((3,), float(i + hvd.rank())) for i in range(len(chosen))]
    results = [way(tensor) for way, tensor in zip(chosen, tensors)]
    for i, result in enumerate(results):
        assert result.tolist() == [sum(range(i, i + hvd.size()))] * 3


@on_every_rank
def test_small_allreduces_that_differ_are_refused():
    usual, is_odd = torch.ones(2, 3), hvd.rank() == 1
    for odd, op in [(torch.ones(3, 2), hvd.Sum), (usual.int(), hvd.Sum), (usual, hvd.Average)]:
        for _ in range(_ROUNDS // 3):
            hvd.allreduce(usual)
            with pytest.raises(MismatchError):
                hvd.allreduce_(odd if is_odd else usual, op=op if is_odd else hvd.Sum)
    assert usual.eq(1).all()


def test_a_large_group_with_members_at_odd_addresses(job):
    def average():
        counts = [3, 1_100_001, 1029, 1_000_000]
        rows = [np.random.default_rng(r).random(sum(counts), np.float32) for r in range(hvd.size())]
        own, mean = torch.from_numpy(rows[hvd.rank()].copy()), np.mean(rows, 0, np.float64)
        apart = torch.cat(hvd.grouped_allreduce(list(own.split(counts))))
        hvd.grouped_allreduce_(list(own.split(counts)))
        np.testing.assert_allclose(apart.numpy(), mean, rtol=3e-7)
        assert torch.equal(own, apart)
        return hashlib.sha256(apart.numpy()).digest()

    assert len(set(job.run(average))) == 1


@on_every_rank
def test_a_tensor_that_is_given_other_data_during_the_call():
    """As by another thread, while torch has let go of the GIL."""

    class Swapping(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.empty_like:
                tensor.data = torch.ones(1000)
                reusers.extend(torch.full((1000,), 7.0) for _ in range(8))
            return result

    tensor, reusers = torch.ones(1000), []
    with Swapping():
        total = hvd.allreduce(tensor, op=hvd.Sum)
    assert reusers and total.unique().tolist() == [hvd.size()]


@on_every_rank
def test_subnormals_survive_whichever_thread_sums_them():
    for count in (5, 1 << 21):
        tiny = torch.full((count,), 1000, dtype=torch.int32).view(torch.float32)
        torch.set_flush_denormal(True)
        try:
            total = hvd.allreduce(tiny, op=hvd.Sum)
        finally:
            torch.set_flush_denormal(False)
        assert total.view(torch.int32).unique().tolist() == [1000 * hvd.size()]
