"""For a sharded optimizer, each rank gets only its own stretch of a large gradient.

The rest of its `.grad` becomes zero, but for one element that holds the norm of the other ranks'
shards. So the 2-norm is that of the whole gradient, and it is finite on all ranks or on none:
clipping by norm and GradScaler work unchanged.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Sequence

import torch

from perseus._core import Compress
from perseus.job.communicators import Communicator
from perseus.torch import cuda
from perseus.torch.gradients import loose
from perseus.torch.gradients.bucket import Bucket, Member, Origin
from perseus.torch.gradients.gradient import Choice, Gradient
from perseus.torch.ops import collectives, shards
from perseus.torch.ops.options import ReduceOptions

# Below this, an operation of its own costs a tensor more than the bytes that it saves.
_FEWEST_ELEMENTS = 1 << 16
_SUM = ReduceOptions()


def is_worthwhile(origin: Origin, member: Member) -> bool:
    """An allreduce in 16 bits moves no more bytes than this does in 32."""
    job, method = origin.job, origin.method
    if not (method.shards and method.average) or job.settings.carrying or job.settings.replays:
        return False
    where = method.bucket_options(job.settings, member.gpu is not None, Choice()).compress
    is_inside_host = where == Compress.BETWEEN_HOSTS and len(job.placement.hosts) == 1
    is_exact = member.dtype is torch.float64 or where == Compress.NOWHERE or is_inside_host
    is_wide = member.dtype in (torch.float32, torch.float64)
    return is_wide and is_exact and member.shape.numel() >= _FEWEST_ELEMENTS


class ScatteredBucket(Bucket):
    """It has one member."""

    def __init__(
        self, origin: Origin, name: str, members: Sequence[Member], choice: Choice
    ) -> None:
        super().__init__(origin, name, members, choice)
        self._comm, self._checks = origin.comm, origin.job.settings.nan_check
        self._own_is_finite = True

    def send_if_all_fit(self, streams: Collection[int]) -> None:
        has_grad = self._parameters[0].grad is not None
        if has_grad and self.is_on_current_stream(streams) and self.fits(self.members[0]):
            self.send(self.members)

    def send(self, members: Sequence[Member]) -> None:
        [member], comm = members, self._comm
        take_back(member.gradient, comm)
        grad = self._grad_of(member)
        if grad is not None and grad.stride() != member.strides:
            grad.data = torch.empty_strided(
                member.shape, member.strides, dtype=self.dtype, device=self._device
            ).copy_(grad)
        flat = shards.flat(self._buffer_for(member, grad))
        self._own_is_finite = not self._checks or loose.is_finite(flat)
        own = flat[shards.of_rank(len(flat), comm)]
        place = None if self.gpu is None else (self.gpu, [cuda.current_stream(self.gpu)])
        self.handle = self.channel.reducescatter(
            self._reduction.core,
            self._name,
            flat.shape,
            flat.data_ptr(),
            own.data_ptr(),
            shards.lengths(len(flat), comm.size),
            comm.index,
            place,
            flat,
            False,
        )
        self._note_sent(members, [grad])

    def _store_results(self) -> tuple[set[int], set[int]]:
        grad = self._grads[0]
        self._sent[0].gradient.scattered = None if grad is None else weakref.ref(grad)
        return set() if self._own_is_finite else {0}, set()


def _parts(grad: torch.Tensor, comm: Communicator) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """This rank's stretch, and what lies before and after it."""
    flat = shards.flat(grad)
    own = shards.of_rank(len(flat), comm)
    return flat[own], [each for each in (flat[: own.start], flat[own.stop :]) if len(each)]


def still_scattered(gradient: Gradient) -> torch.Tensor | None:
    """Unless the program has replaced it."""
    grad = gradient.scattered and gradient.scattered()
    return grad if grad is gradient.parameter.grad else None


def follow_replacement(gradient: Gradient, comm: Communicator) -> None:
    """Such as `p.grad = p.grad / n`, in the step in which it was scattered."""
    grad = gradient.parameter.grad
    if (
        not gradient.scattered
        or gradient.reduced is None
        or grad is None
        or grad is gradient.reduced
    ):
        return
    is_alike = not grad.is_sparse and grad.stride() == gradient.reduced.stride()
    others = _parts(grad, comm)[1] if is_alike else []
    if not others or others[0][1:].any() or any(each.any() for each in others[1:]):
        raise RuntimeError(
            f"the gradient of {gradient.name!r} was replaced when this rank had only its share of "
            "it. With a ShardedOptimizer, call optimizer.synchronize() before that"
        )
    gradient.scattered, gradient.reduced = weakref.ref(grad), grad


def take_back(gradient: Gradient, comm: Communicator) -> None:
    """Makes `.grad` this rank's part of the mean again, so that more can be added and sent."""
    grad, gradient.scattered = still_scattered(gradient), None
    if grad is not None:
        own, others = _parts(grad, comm)
        own.mul_(comm.size)
        for each in others:
            each.zero_()
        gradient.fresh = True


def mark_norms(gradients: Sequence[Gradient], name: str, comm: Communicator) -> None:
    """All ranks call this, with the gradients that they have just scattered."""
    grads = {
        index: grad
        for index, each in enumerate(gradients)
        if (grad := still_scattered(each)) is not None
    }
    parts = {index: _parts(grad, comm) for index, grad in grads.items()}
    squares = torch.zeros(len(gradients), comm.size, dtype=torch.float64, device="cpu")
    if parts:
        own = torch.stack([torch.dot(own, own).double() for own, _ in parts.values()])
        squares[list(parts), comm.index] = own.cpu()
    collectives.allreduce(squares, name, _SUM, in_place=True, wait=True, comm=comm)
    for index, (gradient, by_rank) in enumerate(zip(gradients, squares.tolist())):
        total = sum(by_rank)
        gradient.result_is_finite = math.isfinite(total)
        others = parts[index][1] if index in parts else []
        for each in others:
            each.zero_()
        if others:
            del by_rank[comm.index]
            others[0][0] = math.sqrt(sum(by_rank)) if gradient.result_is_finite else total


def gather(gradients: Sequence[Gradient], name: str, comm: Communicator) -> None:
    """All ranks call this. Afterwards each has the whole of every gradient."""
    grads = [grad for each in gradients if (grad := still_scattered(each)) is not None]
    for gradient in gradients:
        gradient.scattered = None
    shards.gather(list(map(shards.flat, grads)), name, comm)
