"""Runs one training program twice: on the ranks, and as one process with the whole batch."""

import functools
import hashlib
import inspect

import torch
from torch import nn
from torch.utils._pytree import tree_flatten

import perseus.torch.horovod as hvd
from support.reference import bits, values


class OneProcess:
    is_distributed = False

    def wrap(self, optimizer, model, **options):
        return optimizer

    def mean(self, loss_of_rank):
        return sum(map(loss_of_rank, range(hvd.size()))) / hvd.size()


class OneOfTheRanks:
    is_distributed = True

    def wrap(self, optimizer, model, **options):
        return hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)

    def mean(self, loss_of_rank):
        return loss_of_rank(hvd.rank())


def network(width=6, depth=3):
    torch.manual_seed(0)
    pairs = [(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(*(module for pair in pairs for module in pair))


def sgd(model):
    """Momentum and decay tell a gradient of zero from none."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def loss_of(function, step, width=6, dtype=torch.float32):
    """A function from a rank to its loss."""

    def loss(rank):
        inputs, targets = values(rank, (2, 4, width), dtype, seed=step)
        return (function(inputs) - targets).abs().square().mean()

    return loss


def train(side, model, optimizer, steps=range(4), **batch):
    for step in steps:
        optimizer.zero_grad()
        side.mean(loss_of(model, step, **batch)).backward()
        optimizer.step()
    return model.state_dict()


def compare_with_one_process(job, program, **tolerances):
    """What `program(side)` returns must also have the same bits on all ranks."""

    def compare():
        found = program(OneOfTheRanks())
        torch.testing.assert_close(found, program(OneProcess()), **tolerances)
        tensors = filter(torch.is_tensor, tree_flatten(found)[0])
        return hashlib.sha256(b"".join(bits(each.to_dense()) for each in tensors)).digest()

    assert len(set(job.run(compare))) == 1


def matches_one_process(test):
    """For a test that takes `side` first, and returns what it has trained."""

    @functools.wraps(test)
    def run(job, **arguments):
        compare_with_one_process(job, functools.partial(test, **arguments))

    side, *others = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([side.replace(name="job"), *others])
    return run
