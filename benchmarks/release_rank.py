"""One rank of `release.py`. It answers a work, or a number of calls, with seconds a call."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from multiprocessing.connection import Client
from typing import Any

from torch import nn

import measure
import perseus
from perseus.torch.optim import ShardedOptimizer
from sides import Ddp, Perseus
from timing import Call, turn
from training import Training


class Sharded(Perseus):
    def distribute(self, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
        return model, ShardedOptimizer(optimizer, model.named_parameters())


class Clipped(Perseus):
    def distribute(self, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
        model, optimizer = super().distribute(model, optimizer)
        step = optimizer.step
        optimizer.step = lambda: (nn.utils.clip_grad_norm_(model.parameters(), 1e-3), step())
        return model, optimizer


class Hooked(Ddp):
    warm_steps = Perseus.warm_steps

    def distribute(self, model: nn.Module, optimizer: Any) -> tuple[nn.Module, Any]:
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer


def main(address: str) -> None:
    assert perseus.__file__.startswith(os.environ["PYTHONPATH"])
    sides = {"step": Perseus(), "sharded": Sharded(), "clipped": Clipped(), "ddp": Hooked()}

    def prepare(work: str) -> Call:
        kind, _, argument = work.partition(" ")
        if kind == "allreduce":
            return measure.allreduce(sides["step"], argument)
        if kind == "tensors":
            return measure.tensors(sides["step"], argument)
        if kind in ("step", "ddp"):
            return measure.step(sides[kind], argument)
        return Training(sides[kind], argument).ready(None)

    with Client(address) as connection, contextlib.suppress(EOFError):
        while True:
            if isinstance(request := connection.recv(), str):
                call, request = prepare(request), 2
                gc.collect()
            connection.send(turn(call, request))
    sides["ddp"].close()


if __name__ == "__main__":
    main(*sys.argv[1:])
