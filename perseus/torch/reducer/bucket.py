"""Gradients of one type and device that are agreed on and sent as one.

A reduction reads `.grad` and writes to other memory. So it can be called off at any time, and it
harms no memory that backward still reads. When the round is certain the two change places, and the
rank keeps what it sent, in case the ranks turn out to have made different passes.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, Optional

import torch

from perseus import _core
from perseus.errors import HorovodInternalError
from perseus.torch import cuda
from perseus.torch.reducer.algorithm import Batch, BucketAlgorithm, Member
from perseus.torch.reducer.gradient import Gradient
from perseus.torch.reducer.policy import Grads, SyncPolicy

# The gradients whose memory the program holds, which therefore must not move. None says that no
# round will be undone, so that all can be reduced in place.
Pinned = Optional[Collection[Gradient]]

# Up to this mean size, swapping the bytes costs less than having torch move each tensor.
_MOST_BYTES_SWAPPED = 128 << 10


class Bucket:
    def __init__(self, algorithm: BucketAlgorithm, policy: SyncPolicy) -> None:
        self.algorithm, self.members, self._policy = algorithm, algorithm.members, policy
        self.missing = 0  # gradients that this backward pass has still to deliver
        self.batch: Batch | None = None  # while it is in flight
        self._grads: Grads = []
        self._swaps = False
        self._spare: dict[Gradient, torch.Tensor] = {}
        self._is_small = sum(m.nbytes for m in self.members) <= _MOST_BYTES_SWAPPED * len(self)
        self._shapes = [member.shape for member in self.members]
        self._strides = [member.strides for member in self.members]

    def __len__(self) -> int:
        return len(self.members)

    def _are_plain(self, grads: list[Any]) -> bool:
        """Whether the core can take them as they are. There may be thousands, hence the `map`s."""
        dtype, device = self.algorithm.dtype, self.members[0].device
        try:
            return (
                list(map(torch.Tensor.stride, grads)) == self._strides
                and [grad.shape for grad in grads] == self._shapes
                and all(grad.dtype is dtype and grad.device == device for grad in grads)
                and all(map(torch.Tensor.data_ptr, grads))
                and not dtype.is_complex
            )
        except (TypeError, RuntimeError):  # one is missing, or sparse
            return False

    def _conform(self, member: Member, grad: torch.Tensor | None) -> torch.Tensor:
        dtype = self.algorithm.dtype
        if member.is_sparse:
            return _no_rows(member) if grad is None else grad
        if grad is None:
            return member.empty(dtype).zero_()
        is_plain = not (grad.is_sparse or grad.is_conj()) and grad.stride() == member.strides
        if is_plain and grad.dtype is dtype and grad.data_ptr():
            return grad
        return member.empty(dtype).copy_(grad.detach().to_dense())

    def start_early(self, pinned: Pinned, streams: Collection[int]) -> None:
        """For the hook that delivers the last member. What is unusual waits for the vote."""
        algorithm, grads = self.algorithm, [member.gradient.grad for member in self.members]
        uses_torch = not algorithm.is_native or self._policy.window > 1
        gpu = algorithm.gpu
        if uses_torch and gpu is not None and set(streams) - {cuda.current_stream(gpu)}:
            return
        if algorithm.overlaps and self._are_plain(grads):
            self._start(self.members, grads, True, pinned, streams)

    def start(self, members: Sequence[Member], pinned: Pinned) -> None:
        grads = [member.gradient.grad for member in members]
        self._start(members, grads, self._are_plain(grads), pinned, ())

    def _start(
        self,
        members: Sequence[Member],
        grads: list[Any],
        are_plain: bool,
        pinned: Pinned,
        streams: Collection[int],
    ) -> None:
        gradients = [member.gradient for member in members]
        sources: list[Any] = self._policy.prepare(gradients, grads)
        if not (are_plain and sources is grads):
            sources = list(map(self._conform, members, sources))
        self._swaps = (
            pinned is not None
            and sources is grads
            and are_plain
            and self.algorithm.gpu is None
            and (self._is_small or any(each in pinned for each in gradients))
        )
        if self._swaps:
            self._spare = self._spare or {m.gradient: m.empty(m.dtype) for m in self.members}
            targets = list(self._spare.values())
        elif pinned is None or self.algorithm.is_sparse:
            targets = list(sources)
        else:
            targets = [s if s is not g else torch.empty_like(s) for s, g in zip(sources, grads)]
        batch = Batch(members, sources, targets, streams)
        self.algorithm.start(batch)
        self.batch, self._grads = batch, grads

    def wait_for_result(self) -> bool:
        """Whether the targets have it, for a bucket that has left during backward."""
        handle = self.algorithm.handle if self.algorithm.is_native else None
        return bool(handle and handle.wait(give_way=1) and not handle.is_withdrawn())

    def result_of(self, gradient: Gradient) -> torch.Tensor:
        assert self.batch
        return self.batch.targets[[member.gradient for member in self.members].index(gradient)]

    def advance(self) -> bool:
        """Waits for its operation. Returns whether another has been started."""
        assert self.batch
        if (handle := self.algorithm.handle) and handle.wait() and handle.is_withdrawn():
            raise HorovodInternalError(
                f"a rank was interrupted while {self.algorithm.name} was due"
            )
        return self.algorithm.advance(self.batch)

    def finalize(self, pinned: Pinned) -> tuple[Batch, Sequence[torch.Tensor | None]]:
        """Puts the results into `.grad`. Unless it was in place, also returns what was there."""
        batch, grads = self.batch, self._grads
        assert batch
        self.algorithm.finalize(batch)
        self.forget()
        if not self._swaps:
            rows = zip(batch.members, grads, batch.targets)
            return batch, [_deliver(*row, pinned) for row in rows]
        addresses = (list(map(torch.Tensor.data_ptr, x)) for x in (batch.sources, batch.targets))
        _core.swap_memory(next(addresses), next(addresses), [x.nbytes for x in batch.targets])
        return batch, batch.targets

    def forget(self) -> None:
        self.batch, self._grads, self.algorithm.handle = None, [], None


def _no_rows(member: Member) -> torch.Tensor:
    indices = torch.empty((1, 0), dtype=torch.int64, device=member.device)
    values = indices.new_empty((0, *member.shape[1:]), dtype=member.dtype)
    return torch.sparse_coo_tensor(indices, values, member.shape, check_invariants=True)


def _deliver(
    member: Member, grad: torch.Tensor | None, result: torch.Tensor, pinned: Pinned
) -> torch.Tensor | None:
    gradient = member.gradient
    if result is grad:
        return None
    if result.is_sparse:
        gradient.assign(result)
        return grad
    cuda.note_use(result)
    if grad is None or grad.is_sparse or grad.dtype is not member.dtype:
        gradient.assign(torch.empty_like(gradient.parameter, dtype=member.dtype).copy_(result))
    elif pinned is None:
        grad.detach().copy_(result)
    elif gradient in pinned or result.dtype is not grad.dtype or result.stride() != grad.stride():
        own = grad.detach().clone()
        grad.detach().copy_(result)
        return own
    else:
        own, grad.data = grad.detach(), result
        return own
    return grad
