"""What may happen between two lines of the reducer: a collection, an exception, another thread."""

import gc
import threading
import time
from unittest import mock

import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from perseus.torch.compat import autograd
from perseus.torch.ops import checksum
from support.jobs import TWO_RANKS
from support.pool import on_every_rank
from support.training import loss_of, matches_one_process, network


@pytest.fixture
def job(pools):
    return pools[TWO_RANKS].configure()


@pytest.mark.parametrize("hooked", ["all", "the first to arrive"])
@on_every_rank
def test_a_hook_keeps_a_gradient_and_a_rank_is_late(hooked):
    model, kept = nn.Linear(2, 1), []
    hvd.broadcast_parameters(model.state_dict(), 0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1))
    for parameter in model.parameters() if hooked == "all" else [model.bias]:
        parameter.register_post_accumulate_grad_hook(lambda each: kept.append(each.grad))
    for step in range(2):
        optimizer.zero_grad()
        kept.clear()
        time.sleep(1.5 * step * hvd.rank())
        (model(torch.ones(2)).sum() * (1 + 4 * hvd.rank())).backward()
        assert kept[0].item() == 3
        for grad in kept:
            grad.data = grad.data.clamp(max=2 + hvd.rank())
        optimizer.step()
        assert model.bias.grad.item() == 2.5


@matches_one_process
def test_an_old_optimizer_is_collected_in_the_middle_of_a_pass(side):
    def forward(inputs):
        hidden = model[:2](inputs)
        hidden.register_hook(lambda grad: (gc.collect(), grad)[1])
        return model[2:](hidden)

    model = network()
    for step in range(3):
        cycle = [side.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)]
        cycle.append(cycle)
        side.mean(loss_of(forward, step)).backward()
        cycle[0].step()
        cycle[0].zero_grad()
    return model.state_dict()


def test_an_exception_on_one_rank_in_a_round_ends_the_job(job):
    class Failing(hvd.Compression.none):
        @staticmethod
        def compress(tensor):
            if hvd.rank() == 1:
                raise MemoryError("no room")
            return tensor, None

    def work():
        weight = nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), compression=Failing)
        with pytest.raises((MemoryError, hvd.HorovodInternalError), match="no room"):
            weight.sum().backward()
        optimizer.zero_grad()
        with pytest.raises(hvd.HorovodInternalError, match="MemoryError in the middle of a round"):
            optimizer.step()

    job.run(work)
    job.forget_job()


def test_the_thread_of_a_gpu_tells_a_pass_from_another_threads_grad():
    def look():
        found.append((autograd.current().accumulates, autograd.accumulating()))

    adding, probing, found = autograd.Backward(True), autograd.Backward(False), []
    with mock.patch.object(autograd, "_running", [(-1, adding), (-2, probing)]):
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
    assert found == [(False, adding)]


@on_every_rank
def test_a_gradient_of_zero_that_has_no_memory():
    signs, weight = nn.Parameter(torch.ones(100)), nn.Parameter(torch.zeros(100))
    plain = torch.optim.SGD([signs, weight], lr=1)
    optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=2)
    (torch.sgn(signs) * weight).sum().backward()
    assert weight.grad.sum() == 100
    optimizer.step()
    assert (signs.sum(), weight.sum()) == (100, -100)


def test_the_checksum_for_a_gpu_takes_one_element_of_any_stride():
    strided = torch.tensor([[2.0, 3.0]])[:, 0]
    with mock.patch.object(checksum.cuda, "device_of", lambda _: 0):
        assert checksum.of([strided]) == checksum.of([torch.tensor([2.0])])
        assert checksum.of([strided]) != checksum.of([torch.tensor([3.0])])
