import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from support.jobs import TWO_RANKS
from support.training import compare_with_one_process, network, sgd, train


@pytest.mark.parametrize(("fusion", "sizes"), [("1", [12]), ("4", [3] * 4), ("128", [1] * 12)])
def test_a_bucket_is_one_nth_of_the_gradient_bytes(pools, fusion, sizes):
    def bucket_sizes():
        parameters = [nn.Parameter(torch.zeros(100)) for _ in range(12)]
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD(parameters, lr=1))
        sum(parameters).sum().backward()
        optimizer.step()
        return [len(each.members) for each in optimizer._wrapping.reducer.rounds.buckets]

    def program(side):
        model = network(depth=5)
        return train(side, model, side.wrap(sgd(model), model))

    job = pools[TWO_RANKS].configure(PERSEUS_ALLREDUCE_FUSION=fusion)
    assert job.run(bucket_sizes) == [sizes, sizes]
    compare_with_one_process(job, program)
