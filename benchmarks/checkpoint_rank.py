"""One rank: `checkpoint_rank.py MEGABYTES SAVES`. It commits after every step."""

from __future__ import annotations

import itertools
import json
import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import perseus.torch.horovod as hvd

TENSORS = 100
COPIES = 9


class Turn(NamedTuple):
    step: float
    commit: float
    is_writing: bool  # at its start or its end


def seconds_of(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = action()  # freeing it is no part of the time
    seconds = time.perf_counter() - start
    del result
    return seconds


def is_writing() -> bool:
    own = any(each.name == "perseus-checkpoint" for each in threading.enumerate())
    return bool(hvd.allreduce(torch.tensor(own), op=hvd.Max))


@hvd.elastic.run
def train(state: Any, saves: int) -> list[Turn]:
    turns: list[Turn] = []
    was_writing = False
    while saves:
        step, commit = seconds_of(state.optimizer.step), seconds_of(state.commit)
        writes = is_writing()
        turns.append(Turn(step, commit, writes or was_writing))
        saves -= was_writing and not writes
        was_writing = writes
    return turns


def main(megabytes: int, saves: int) -> None:
    hvd.init()
    elements = megabytes * 10**6 // (2 * TENSORS * 4)
    model = torch.nn.ParameterList(torch.rand(elements) for _ in range(TENSORS))
    for parameter in model:
        parameter.grad = torch.rand(elements)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    optimizer.step()
    tensors = [x.detach() for p in model for x in (p, optimizer.state[p]["momentum_buffer"])]
    # These are all kept, or the allocator would hand the same pages out again.
    kept: list[list[torch.Tensor]] = []
    new = [seconds_of(lambda: kept.append([x.clone() for x in tensors])) for _ in range(3)]
    used = [
        seconds_of(lambda: list(map(torch.Tensor.copy_, kept[0], tensors))) for _ in range(COPIES)
    ]

    turns = train(hvd.elastic.TorchState(model, optimizer), 1 + saves)
    quiet = [each for each in turns if not each.is_writing]
    if not quiet:
        raise SystemExit("the disk was never idle: raise --seconds")
    step = statistics.median(each.step for each in quiet)
    commit = statistics.median(each.commit for each in quiet)
    grouped = itertools.groupby(turns, lambda each: each.is_writing)
    writes = [list(group) for has_write, group in grouped if has_write]
    delays = [sum(x.step + x.commit - step - commit for x in write) for write in writes]
    figures = {
        "one copy into new memory": new,
        "one copy into memory that was used before": used,
        "a commit, while nothing is written": [each.commit for each in quiet],
        "a commit that starts a write": [write[0].commit for write in writes],
        "all that the first write adds to steps and commits": delays[:1],
        "all that a later write adds to steps and commits": delays[1:],
        "from the start of a write to its end": [sum(x.step + x.commit for x in w) for w in writes],
    }
    if hvd.rank() == 0:
        print(json.dumps(figures))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
