"""One rank uses several GPUs. The tests say which one a tensor is on."""

import time
from unittest import mock

import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from perseus.torch import cuda
from perseus.torch.optim import ShardedOptimizer
from support import gpu
from support.jobs import THREE_RANKS, TWO_RANKS
from support.reference import all_values, assert_rounded, values
from support.training import compare_with_one_process, sgd, train

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["nccl", "cpu"])
def job(pools, request):
    pools[TWO_RANKS].forget_job()
    return pools[TWO_RANKS].configure(**{**gpu.variables(), "PERSEUS_GPU_TRANSPORT": request.param})


def test_every_collective_on_any_of_each_ranks_gpus(job):
    def check():
        rank, everyone = hvd.rank(), all_values(2, (4, 3))
        for turn, choices in enumerate([(0, 1), (1, 0), (0, 0), (1, 1), (0, 1)]):
            with mock.patch.object(cuda, "device_of", lambda _: 2 * rank + choices[rank]):  # noqa: B023
                own = values(rank, (4, 3))
                assert_rounded(hvd.allreduce(own), everyone.mean(0))
                assert_rounded(hvd.allgather(own), everyone.reshape(8, 3))
                assert_rounded(hvd.broadcast(own, turn % 2), everyone[turn % 2])
                assert_rounded(hvd.reducescatter(own), everyone.mean(0)[2 * rank :][:2])
                assert_rounded(hvd.alltoall(own), everyone[:, 2 * rank :][:, :2].reshape(4, 3))
        return gpu.count("communicators")

    assert job.run(check) in ([0, 0], [4, 4])


def test_a_set_on_one_host_hears_of_a_second_gpu_before_its_first_use(pools):
    def check():
        pair, counts = hvd.add_process_set([1, 2]), []
        for gpus in [(1, 2), (3, 2), (3, 2)] if hvd.rank() else ():
            time.sleep(0.1 * (hvd.rank() == 1))  # so its ticket is the one that decides
            with mock.patch.object(cuda, "device_of", lambda _: gpus[hvd.rank() - 1]):  # noqa: B023
                hvd.allreduce(torch.ones(4), process_set=pair)
            counts.append(gpu.count("communicators"))
        assert not counts or counts[0] < counts[1] == counts[2]

    job = pools[THREE_RANKS].configure(**gpu.variables(hosts=[0, 1, 1]))
    job.forget_job()
    job.run(check)


def test_a_group_with_members_on_both(job):
    def check():
        shapes = [(n,) for n in range(1, 7)]
        with mock.patch.object(cuda, "device_of", lambda x: 2 * hvd.rank() + len(x) % 2):
            found = hvd.grouped_allreduce([values(hvd.rank(), shape) for shape in shapes])
        for result, shape in zip(found, shapes):
            assert_rounded(result, all_values(2, shape).mean(0))

    job.run(check)


@pytest.mark.parametrize("make", [hvd.DistributedOptimizer, ShardedOptimizer])
def test_a_model_that_each_rank_splits_in_its_own_way(job, make):
    def program(side):
        torch.manual_seed(0)
        widths = [6, 301, 302, 303, 6]
        model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
        later = {301, 302, 303} if hvd.rank() else {303}
        seen = set()

        def device_of(tensor):
            is_later = not later.isdisjoint(tensor.shape[:1])
            seen.add(device := 2 * hvd.rank() + is_later)
            return device

        with mock.patch.object(cuda, "device_of", device_of):
            optimizer = sgd(model)
            if side.is_distributed:
                hvd.broadcast_parameters(model.state_dict(), 0)
                optimizer = make(optimizer, model.named_parameters())
            result = train(side, model, optimizer)
        assert len(seen) == 2 * side.is_distributed
        return result

    compare_with_one_process(job, program)


def test_a_gpu_that_is_not_there(pools):
    def reduce():
        if hvd.rank() == 0:
            with pytest.raises(hvd.MismatchError, match=r"rank 1: raised.*invalid device"):
                hvd.allreduce(torch.ones(1))
        else:
            elsewhere = mock.patch.object(cuda, "device_of", lambda _: 9)
            with elsewhere, pytest.raises(RuntimeError, match="invalid device ordinal"):
                hvd.allreduce(torch.ones(1))
            assert b"no such device" in gpu.stand_in().stand_in_take_violations()
        assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2

    pools[TWO_RANKS].configure(**gpu.variables()).run(reduce)
