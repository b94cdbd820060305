"""An optimizer whose gradients are given, so that NumPy can say what should become of them."""

import numpy as np
import torch
from torch import nn

import perseus.torch.horovod as hvd
from support.reference import all_values, bits, widened


def gradients_at(step, shapes):
    """In float64, each with a first dimension for the rank."""
    return [all_values(hvd.size(), shape, seed=100 * step + i) for i, shape in enumerate(shapes)]


class Feed:
    """Plain SGD at rate 1 from zero, so a weight is minus the sum of all that was applied."""

    def __init__(self, shapes, dtype=torch.float32, fused=False, **options):
        self.shapes = shapes
        self.model = nn.ParameterList(torch.zeros(shape, dtype=dtype) for shape in shapes)
        plain = torch.optim.SGD(self.model, lr=1, **({"fused": True} if fused else {}))
        self.optimizer = hvd.DistributedOptimizer(plain, self.model.named_parameters(), **options)

    def loss(self, gradients):
        """A gradient of None leaves its parameter unused."""
        own = [(p, g[hvd.rank()]) for p, g in zip(self.model, gradients) if g is not None]
        return sum((p * torch.from_numpy(np.asarray(g)).to(p.dtype)).sum() for p, g in own)

    def step(self, gradients):
        """Returns each `.grad`, as backward left it."""
        self.optimizer.zero_grad()
        self.loss(gradients).backward()
        found = [None if p.grad is None else widened(p.grad.clone()) for p in self.model]
        self.optimizer.step()
        return found

    def train(self, steps):
        return [self.step(gradients_at(step, self.shapes)) for step in steps]

    @property
    def applied(self):
        return [-widened(parameter) for parameter in self.model]

    @property
    def bits(self):
        return b"".join(map(bits, self.model))


def reduced(*own_gradients, **options):
    """What an optimizer makes of each gradient, one a step."""
    weight = nn.Parameter(torch.zeros_like(own_gradients[0]))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=0), **options)
    results = []
    for gradient in own_gradients:
        optimizer.zero_grad()
        weight.backward(gradient.clone())
        optimizer.synchronize()
        results.append(weight.grad)
    return results


def assert_all_close(found, expected, tolerance=1e-5):
    assert len(found) == len(expected)
    for one, other in zip(found, expected):
        np.testing.assert_allclose(one, other, tolerance, tolerance)
