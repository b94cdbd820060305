"""For a sharded optimizer, each rank gets only its own shard of a large gradient.

The rest of its `.grad` becomes zero, but for one element that holds the norm of the other ranks'
shards. So the 2-norm is that of the whole gradient, and it is finite on all ranks or on none:
clipping by norm and GradScaler work unchanged.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from perseus._core import Compress
from perseus.torch.ops import collectives, shards
from perseus.torch.ops.options import ReduceOptions
from perseus.torch.reducer.algorithm import Batch, BucketAlgorithm, Member, options_for
from perseus.torch.reducer.config import Choice
from perseus.torch.reducer.gradient import Gradient, is_finite
from perseus.torch.reducer.step_state import Context

# Below this, an operation of its own costs a tensor more than the bytes that it saves.
_FEWEST_ELEMENTS = 1 << 16
_SUM = ReduceOptions()


class ReduceScatter(BucketAlgorithm):
    is_fused = False

    @classmethod
    def accepts(cls, context: Context, member: Member, members: Sequence[Member]) -> bool:
        """It cannot cast to 16 bits, and an allreduce that does moves no more bytes."""
        job, config = context.job, context.config
        if (
            not (config.shards and config.average)
            or job.settings.residual_variables
            or job.settings.replays
        ):
            return False
        options = options_for(context, member, Choice())
        where = options.compress
        is_inside_host = where == Compress.BETWEEN_HOSTS and len(job.placement.hosts) == 1
        is_exact = member.dtype is torch.float64 or where == Compress.NOWHERE or is_inside_host
        is_wide = member.dtype in (torch.float32, torch.float64)
        can_serve = is_exact or bool(options.block_bits)
        return is_wide and can_serve and member.shape.numel() >= _FEWEST_ELEMENTS

    def start(self, batch: Batch) -> None:
        comm, source, target = (
            self.context.comm,
            *map(shards.flat, (*batch.sources, *batch.targets)),
        )
        batch.partial = self
        batch.bad_sources = [0] if self.options.check_finite and not is_finite(source) else []
        self.handle = self.channel.reducescatter(
            self.options.for_type(self.dtype).core,
            self.name,
            source.shape,
            source.data_ptr(),
            target[shards.of_rank(len(source), comm)].data_ptr(),
            shards.lengths(len(source), comm.size),
            comm.index,
            sum(self.noises(batch.members, 1)),
            self.place(batch.streams),
            (source, target),
            False,
            self.parameter_names,
        )

    def _flat(self, gradient: Gradient) -> torch.Tensor:
        grad, member = gradient.grad, self.members[0]
        if grad is None:
            return member.empty(member.dtype).zero_().view(-1)
        if grad.stride() != member.strides:
            grad.data = member.empty(grad.dtype).copy_(grad.detach())
        return shards.flat(grad)

    def _parts(self, gradient: Gradient) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """This rank's shard, and what lies before and after it."""
        flat = self._flat(gradient)
        own = shards.of_rank(len(flat), self.context.comm)
        return flat[own], [each for each in (flat[: own.start], flat[own.stop :]) if len(each)]

    @classmethod
    def end_round(cls, context: Context, batches: Sequence[Batch]) -> None:
        """The norms stay on the gradients' device, so that the host need not wait for it."""
        by_place: dict[object, list[Batch]] = {}
        for batch in batches:
            by_place.setdefault(batch.members[0].neighbourhood, []).append(batch)
        for index, each in enumerate(by_place.values()):
            _note_norms(context, f"{context.label}.norms of gradients {index}", each)

    def is_shard(self, gradient: Gradient, is_replaced: bool) -> bool:
        grad = gradient.grad
        if grad is None or grad.is_sparse or grad.shape != self.members[0].shape:
            return False
        own, (first, *others) = self._parts(gradient)
        has_norm = not is_replaced or first[0] != 0 or not own.any()
        return bool(has_norm) and not any(each.any() for each in (first[1:], *others))

    def reopen(self, gradient: Gradient) -> None:
        own, others = self._parts(gradient)
        own.mul_(self.context.comm.size)
        for each in others:
            each.zero_()

    def gather(self, gradients: Sequence[Gradient]) -> None:
        flats = [_as_own(each.partial)._flat(each) for each in gradients]
        shards.gather(flats, f"{self.context.label}.gradients", self.context.comm)


def _note_norms(context: Context, name: str, batches: Sequence[Batch]) -> None:
    comm = context.comm
    parts = [_as_own(batch.partial)._parts(batch.members[0].gradient) for batch in batches]
    own_squares = torch.stack([torch.dot(own, own).double() for own, _ in parts])
    squares = own_squares.new_zeros(comm.size, len(batches))
    squares[comm.index] = own_squares
    collectives.allreduce(squares, name, _SUM, in_place=True, comm=comm).result_in_stream()
    totals = squares.sum(0)
    squares[comm.index].zero_()
    norms = torch.where(totals.isfinite(), squares.sum(0).sqrt(), totals)
    for (_, others), norm in zip(parts, norms.split(1)):
        for each in others:
            each.zero_()
        others[0][:1].copy_(norm)
    if context.job.settings.checks_finite:
        for batch, is_good in zip(batches, totals.isfinite().tolist()):
            batch.bad_targets = [] if is_good else [0]


def _as_own(partial: object) -> ReduceScatter:
    assert isinstance(partial, ReduceScatter)
    return partial
