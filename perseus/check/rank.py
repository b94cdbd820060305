"""A rank of the self-test: `python -m perseus.check.rank GPUS SECONDS`."""

from __future__ import annotations

import signal
import sys
from collections.abc import Iterator, Sequence

import torch

import perseus.torch.horovod as hvd
from perseus.check.self_test import SIZE, success_of

# Small and large tensors take different paths through the core.
_LENGTHS = (5, 1_000_003)
_LAST_BIT = 2**-22  # a mean may be off by that. The sums of 1,024 ranks still have to be exact


def _input_of(rank: int, length: int) -> torch.Tensor:
    """Whole numbers, so that the results are exact."""
    return (torch.arange(length) * (rank + 2) % 251 + rank).float()


def wrong_results(device: str, lengths: Sequence[int]) -> Iterator[str]:
    rank, size = hvd.rank(), hvd.size()
    for length in lengths:
        inputs = [_input_of(each, length) for each in range(size)]
        own, total = inputs[rank].to(device), torch.stack(inputs).sum(0)
        ragged = torch.cat([values[each:] for each, values in enumerate(inputs)])
        results = {
            "allreduce (Sum)": (hvd.allreduce(own, op=hvd.Sum), total),
            "allreduce (Average)": (hvd.allreduce(own), total / size),
            "allgather": (hvd.allgather(own[rank:], stack=False), ragged),
            "broadcast": (hvd.broadcast(own, size - 1), inputs[-1]),
        }
        for operation, (result, expected) in results.items():
            if result.shape != expected.shape or not result.cpu().allclose(expected, _LAST_BIT, 0):
                yield f"{operation} of {length} elements on {device} is wrong"


def require_right_results(device: str) -> None:
    for complaint in wrong_results(device, _LENGTHS):
        sys.exit(f"rank {hvd.rank()}: {complaint}")


def main(gpus: int, seconds: int) -> None:
    signal.alarm(seconds)  # in case a broken launcher leaves this process behind
    hvd.init()
    rank = hvd.rank()
    if hvd.size() != SIZE:
        sys.exit(f"the launcher was to start a job of {SIZE} ranks, but this one has {hvd.size()}")
    require_right_results("cpu")
    if gpus:
        torch.cuda.set_device(rank % gpus)
        require_right_results(f"cuda:{rank % gpus}")
    hvd.shutdown()
    print(success_of(rank), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
