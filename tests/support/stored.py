"""The training run that tests/stored interrupts. A change here invalidates the stored files."""

import torch
from torch import nn

import perseus.torch.horovod as hvd
from perseus.torch.optim import LAMB, ShardedOptimizer, mixed_precision
from support.processes import TESTS

FOLDER = TESTS / "stored/format-1"
SHAPES = [(4, 3), (5,)]
STEPS_BEFORE, STEPS_AFTER = range(2), range(2, 4)
PAIR = [0, 2]


def first_weights():
    return [(torch.arange(torch.Size(s).numel()).view(s) - 2.0) / 4 for s in SHAPES]


def gradients(rank, step):
    """Exact in FP16, and made with no random generator, whose numbers may change."""
    counts = [torch.arange(torch.Size(shape).numel()).view(shape) for shape in SHAPES]
    return [((each * (rank + 2) + 3 * step) % 11 - 4.0) / 16 for each in counts]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.bias = map(nn.Parameter, first_weights())


def train(optimizer, steps, passes=1, is_sparse=False):
    table, bias = optimizer.param_groups[0]["params"]
    # On the host, torch 2.1 lacks what looks for an overflow in FP16.
    is_scaled = hasattr(optimizer, "scale_loss") and hasattr(torch.amp, "GradScaler")
    scale = optimizer.scale_loss if is_scaled else lambda loss: loss
    for step in steps:
        optimizer.zero_grad()
        for _ in range(passes):
            rows = nn.functional.embedding(torch.arange(len(table)), table, sparse=is_sparse)
            pairs = zip((rows, bias), gradients(hvd.rank(), step))
            scale(sum((each.float() * gradient).sum() for each, gradient in pairs)).backward()
        optimizer.step()


def sgd(model, momentum=0.5):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


def lamb(model):
    return LAMB(model.parameters(), lr=0.01, weight_decay=0.1, max_grad_norm=None)


def build(make, shards=False, is_o2=False, loss_scale=64):
    model = Model()
    wrap = ShardedOptimizer if shards else hvd.DistributedOptimizer
    optimizer = wrap(make(model), model.named_parameters())
    if is_o2:
        mixed_precision(model, optimizer, max_loss_scale=loss_scale)
    return model, optimizer


# By the name of its file, the arguments of `build` for the optimizer that wrote a `state_dict()`.
STATES = {
    "plain": (adam, False, False),
    "sharded": (adam, True, False),
    "lamb": (lamb, False, False),
    "sharded-lamb": (lamb, True, False),
    "o2": (adam, False, True),
    "sharded-o2": (adam, True, True),
}
