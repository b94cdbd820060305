"""For tests in which each rank makes passes of its own, and a step ends in one of several ways."""

import torch
from torch import nn

import perseus.torch.horovod as hvd

HAS_SCALER = hasattr(torch.amp, "GradScaler")  # for the host
# Those that always get the average, whatever passes the ranks have made.
SAFE_ENDINGS = ["no edit", "clip norm", "clip value", "synchronize, clamp"]
SAFE_ENDINGS += ["GradScaler", "GradScaler, clip norm"] * HAS_SCALER
SEVERAL_BUCKETS = {"PERSEUS_ALLREDUCE_FUSION": "3"}


def on_each_rank(side, model, passes, ranks=None):
    """Calls `passes(rank)`. One process does so for each rank, and averages the gradients."""
    if side.is_distributed:
        passes(hvd.rank())
        return
    everyone = []
    for rank in range(hvd.size()) if ranks is None else ranks:
        model.zero_grad()
        passes(rank)
        everyone.append([each.grad for each in model.parameters()])
    for parameter, grads in zip(model.parameters(), zip(*everyone)):
        grads = [each for each in grads if each is not None]
        parameter.grad = sum(grads) / hvd.size() if grads else None


def with_gradient():
    """Torch cannot clip the values of no gradients, as on a rank that has made no pass."""
    tensor = torch.zeros(1)
    tensor.grad = torch.zeros(1)
    return tensor


class Ending:
    """What a loop does from its loss to its update. The words of `how` say what."""

    def __init__(self, how, side):
        self.how, self.side, self.scaler = how, side, None
        if "GradScaler" in how:
            self.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
            self.scaler.scale(torch.ones(()))  # which also a rank with no pass must have called

    def backward(self, loss):
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def step(self, model, optimizer):
        if "synchronize" in self.how and self.side.is_distributed:
            optimizer.synchronize()
        if self.scaler and self.how != "GradScaler":
            self.scaler.unscale_(optimizer)
        if "clip norm" in self.how:
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        if "clip value" in self.how:
            nn.utils.clip_grad_value_([*model.parameters(), with_gradient()], 0.02)
        for parameter in model.parameters() if "clamp" in self.how else ():
            if parameter.grad is not None:
                parameter.grad.data.clamp_(-0.02, 0.02)
        if self.scaler:
            self.scaler.step(optimizer)
            self.scaler.update()
        else:
            optimizer.step()

    def result(self, model):
        return {**model.state_dict(), "loss scale": self.scaler.get_scale() if self.scaler else 1}
