"""Times the link between two ranks, on the job's own transport. Both ranks make the same calls."""

from __future__ import annotations

import functools
import math
import time

import torch

from perseus import _core
from perseus.runtime.communicators import Communicator
from perseus.torch.ops import collectives

_ROUND_TRIPS_SECONDS = 0.2
_MOST_RUNS = 5
_GROUPS = 16  # in a run
_MOST_TRIPS_IN_GROUP = 8

_TRANSFER_SECONDS = 0.1
_LONGEST_TRANSFER_SECONDS = 1.0
_LONG_TRANSFERS = 3
_OVERHEAD_SHARE = 0.05
_FIRST_BYTES = 16 << 10
_BUFFER_BYTES = 64 << 20
# A shaper's burst passes at any speed, so a short transfer says little of a far longer one.
_MOST_GROWTH = 4


def _value_of(root: int, number: float, pair: Communicator) -> float:
    tensor = torch.tensor([number], dtype=torch.float64)
    collectives.broadcast(tensor, root, None, in_place=True, wait=True, comm=pair)
    return tensor.item()


def _operation_seconds(pair: Communicator) -> float:
    """What it takes to agree on an operation, by way of rank 0, and to send next to nothing."""
    times = [time.perf_counter()]
    for root in pair.ranks * 2:
        _value_of(root, 0, pair)
        times.append(time.perf_counter())
    # Two in a row have a message each way. The first two also connect.
    return _value_of(pair.ranks[0], min(b - a for a, b in zip(times, times[2:])), pair)


def _time_round_trips(trips: int, pair: Communicator) -> float:
    """The ranks swap a byte again and again, so two swaps take one round trip.

    Agreeing on an operation takes a detour over rank 0. So the swaps are submitted ahead, in groups
    of so many round trips, and the clock starts when the first group has ended.
    """
    both = torch.zeros(2, dtype=torch.uint8)
    own, target = both[pair.index].data_ptr(), both.data_ptr()

    def submit_group() -> _core.Handle:
        swaps = pair.channel.collector()
        for _ in range(2 * trips):
            swaps.allgather_into("uint8", 1, own, 1, target, [1, 1], None, both, False)
        return pair.channel.group(_core.Kind.ALLGATHER, "", swaps, False)

    submitted = time.perf_counter()
    groups = [submit_group() for _ in range(_GROUPS)]
    groups[0].wait()
    start, timed = time.perf_counter(), sum(not each.is_finished() for each in groups)
    if timed < _GROUPS / 2:  # this thread woke too late to time the rest alone
        start, timed = submitted, _GROUPS
    groups[-1].wait()
    return (time.perf_counter() - start) / (timed * trips)


def round_trip(pair: Communicator) -> float:
    """Seconds: the mean of the fastest run. A long link gets few round trips, in one run."""
    affordable = _ROUND_TRIPS_SECONDS / _operation_seconds(pair) / _GROUPS
    trips = min(math.ceil(affordable / _MOST_RUNS), _MOST_TRIPS_IN_GROUP)
    runs = min(math.ceil(affordable), _MOST_RUNS)
    return min(_time_round_trips(trips, pair) for _ in range(runs))


@functools.cache
def _buffer() -> torch.Tensor:
    return torch.ones(_BUFFER_BYTES, dtype=torch.uint8)


def _transfer(size: int, sender: int, pair: Communicator) -> None:
    parts = (_buffer()[: size - sent] for sent in range(0, size, _BUFFER_BYTES))
    for each in [collectives.broadcast(x, sender, None, in_place=True, comm=pair) for x in parts]:
        each.result()


def bandwidth(sender: int, pair: Communicator) -> float:
    """Bits a second from `sender` to the other rank, by that one's clock.

    Transfers grow until several in a row are long. The first of those uses up a shaper's burst
    and TCP's slow start, and the fastest of the rest counts.
    """
    [receiver] = set(pair.ranks) - {sender}
    _buffer()
    enough = max(_TRANSFER_SECONDS, _operation_seconds(pair) / _OVERHEAD_SHARE)
    enough = min(enough, _LONGEST_TRANSFER_SECONDS)
    size, last_end = _FIRST_BYTES, time.perf_counter()
    rates: list[float] = []
    while len(rates) < _LONG_TRANSFERS:
        _transfer(size, sender, pair)
        # The clock never stops: a shaper would save up a burst in any time that is left out.
        start, last_end = last_end, time.perf_counter()
        seconds = _value_of(receiver, last_end - start, pair)
        rates = [*rates, 8 * size / seconds] if seconds > enough / 2 else []
        size = max(round(size * min(enough / seconds, _MOST_GROWTH)), _FIRST_BYTES)
    return max(rates[1:])
