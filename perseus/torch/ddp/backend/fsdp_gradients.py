"""With PERSEUS_WIRE_BITS, FSDP's sums of gradients cross in blocks. No other collective does."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence

import torch

from perseus._core import Compress
from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job
from perseus.torch.compat import fsdp
from perseus.torch.ddp.backend import operations
from perseus.torch.ops import tensors
from perseus.torch.ops.handles import Handle
from perseus.torch.ops.options import Reduction
from perseus.torch.reducer import noise

_BLOCK = 32  # values

sums = 0  # so far, in this process. It decides the rounding.


class _Running(threading.local):
    lengths: fsdp.Lengths = []  # noqa: RUF012  replaced, and never changed
    own = 0


_running = _Running()


@contextlib.contextmanager
def _reducing(lengths: fsdp.Lengths, own: int) -> Iterator[None]:
    _running.lengths, _running.own = lengths, own
    try:
        yield
    finally:
        _running.lengths = []


@functools.cache
def _install() -> None:
    fsdp.patch(_reducing)


def for_group(job: Job, comm: Communicator) -> FsdpGradients | None:
    """None unless it is asked for, and the group spans hosts."""
    bits = job.settings.bits_of_fsdp
    if bits == 32 or job.placement.count_hosts(comm.ranks) == 1:
        return None
    _install()
    return FsdpGradients(bits)


@dataclasses.dataclass(frozen=True)
class FsdpGradients:
    """Its collectives are those of `operations`, for a buffer that `is_shard` or `is_whole`."""

    bits: int

    def is_whole(self, inputs: Sequence[torch.Tensor], comm: Communicator) -> bool:
        lengths = _running.lengths
        return len(lengths) == comm.size and _is_one_of(inputs, sum(map(sum, lengths)))

    def is_shard(self, inputs: Sequence[torch.Tensor]) -> bool:
        """Hybrid sharding sums that with the replicas."""
        lengths = _running.lengths
        return bool(lengths) and _is_one_of(inputs, sum(lengths[_running.own]))

    def _begin(self, op: object, data: torch.Tensor) -> tuple[Reduction, int]:
        global sums
        sums += 1
        usual = operations.options_for(op, data)
        options = dataclasses.replace(
            usual,
            compress=Compress.BETWEEN_HOSTS,
            block_bits=self.bits,
            is_native=usual.is_native and self.bits == 16,
        )
        return options.for_type(data.dtype), noise.in_round(_running.own << 48, sums)

    def reduce_scatter_single(
        self, output: torch.Tensor, tensor: torch.Tensor, op: object, comm: Communicator, wait: bool
    ) -> Handle:
        lengths = _running.lengths
        source = _spread(operations.flat(tensor), [n for shard in lengths for n in shard])
        counts, own = [sum(map(_whole_blocks, shard)) for shard in lengths], lengths[comm.index]
        is_spread = counts[comm.index] != sum(own)
        target = source.new_empty(counts[comm.index]) if is_spread else operations.flat(output)
        reduction, first_noise = self._begin(op, source)
        core = operations.start_reduce_scatter(
            reduction, source, target, counts, comm, wait, first_noise
        )
        return Handle(core, None, lambda: operations.store(_close_up(target, own), [output]))

    def allreduce(self, tensor: torch.Tensor, op: object, comm: Communicator, wait: bool) -> Handle:
        data, counts = operations.flat(tensor), _running.lengths[_running.own]
        reduction, first_noise = self._begin(op, data)
        parts = data.split(counts)
        places = [each.data_ptr() for each in parts]
        noises = [(first_noise + each.storage_offset()) % 2**64 for each in parts]
        core = comm.channel.allreduce_bucket(
            reduction.core,
            "",
            places,
            places,
            counts,
            noises,
            tensors.place_of(data),
            data,
            False,
            (),
        )
        return Handle(core, None, lambda: operations.store(data, [tensor]))


def _is_one_of(inputs: Sequence[torch.Tensor], count: int) -> bool:
    return len(inputs) == 1 and inputs[0].numel() == count > 0 and inputs[0].is_floating_point()


def _whole_blocks(count: int) -> int:
    return count + -count % _BLOCK


def _spread(flat: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    """With zeros after each part, so that no two tensors share a block."""
    if all(count % _BLOCK == 0 for count in lengths):
        return flat
    zeros = flat.new_zeros(_BLOCK)
    return torch.cat(
        [x for part in flat.split(list(lengths)) for x in (part, zeros[: -len(part) % _BLOCK])]
    )


def _close_up(spread: torch.Tensor, lengths: Sequence[int]) -> torch.Tensor:
    if len(spread) == sum(lengths):
        return spread
    parts = spread.split(list(map(_whole_blocks, lengths)))
    return torch.cat([part[:count] for part, count in zip(parts, lengths)])
