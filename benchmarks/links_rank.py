"""One rank: `links_rank.py TRANSPORT,TRANSPORT... WORK...`. Rank 0 prints JSON lines."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from mpi4py import MPI

from sides import Ddp, Perseus, RawMpi, Side
from timing import WORLD, Call, milliseconds, tell
from training import Training
from workloads import EXACT, IN_16_BITS, MESSAGE_BYTES


def _checked(make: Callable[[torch.Tensor], Call], size: str) -> Call:
    pattern = (torch.arange(MESSAGE_BYTES[size] // 4) % 251 + 1).float()
    tensor = pattern * (WORLD.rank + 1)
    call = make(tensor)
    call()
    if not torch.equal(tensor, pattern * sum(range(1, WORLD.size + 1))):
        raise AssertionError(f"wrong sum of {size}")
    tensor.zero_()  # which stays finite however often it is summed
    return call


def _while_busy(start: Callable[[], Any], is_done: Callable[[Any], bool]) -> Call:
    """Python computes, and looks at the operation every few microseconds."""

    def call() -> None:
        handle = start()
        while not is_done(handle):
            sum(range(200))

    return call


def _busy_summers(hvd: Any) -> dict[str, Callable[[torch.Tensor], Call]]:
    return {
        "Perseus": lambda x: _while_busy(lambda: hvd.allreduce_async_(x, op=hvd.Sum), hvd.poll),
        "Gloo": lambda x: _while_busy(
            lambda: dist.all_reduce(x, async_op=True), lambda work: work.is_completed()
        ),
        "MPI": lambda x: _while_busy(
            lambda: WORLD.Iallreduce(MPI.IN_PLACE, x.numpy()), MPI.Request.Test
        ),
    }


def calls_for(work: str, perseus: Perseus, gloo: Side) -> dict[str, Call]:
    kind, _, argument = work.partition(" ")
    if kind == "step":
        tolerance = IN_16_BITS if argument == "FP16" else EXACT
        sides = {"Perseus": perseus, "DDP": gloo}
        return {name: Training(side, "slim").ready(tolerance) for name, side in sides.items()}
    summers = {"Perseus": perseus.summer, "Gloo": gloo.summer, "MPI": RawMpi().summer}
    chosen = _busy_summers(perseus.hvd) if kind == "busy" else summers
    return {name: _checked(summer, argument) for name, summer in chosen.items()}


def main(transports: str, *works: str) -> None:
    for work in works:
        for transport in transports.split(","):
            variables = {"PERSEUS_TRANSPORT": transport}
            if work == "step FP32":
                variables["PERSEUS_ALLREDUCE_DTYPE"] = "1"
            perseus, gloo = Perseus(variables), Ddp(fp16=work == "step FP16")
            with contextlib.closing(perseus), contextlib.closing(gloo):
                calls = calls_for(work, perseus, gloo)
                times = milliseconds(list(calls.values()))
                tell(work=work, transport=transport, ms=dict(zip(calls, times)))
                del calls
                gc.collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
