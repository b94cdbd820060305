"""Gradients of one type and device that are agreed on and sent as one.

A reduction reads `.grad` and writes to other memory. So it can be called off at any time, and it
harms no memory that backward still reads. When the round is certain the two change places, and the
rank keeps what it sent, in case the ranks turn out to have made different passes.

A plan's only bucket is complete when backward is all but over. So it waits for the vote, and is
then backed up and reduced in place, which is easier on the caches.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Optional

import torch

from perseus import _core
from perseus.errors import HorovodInternalError
from perseus.torch import cuda
from perseus.torch.reducer.algorithm import (
    Batch,
    BucketAlgorithm,
    Member,
    Places,
    Streams,
    addresses_of,
)
from perseus.torch.reducer.gradient import Gradient, grads_of
from perseus.torch.reducer.policy import Grads, SyncPolicy

# The gradients whose memory the program holds, which therefore must not move. None says that no
# round will be undone, so that all can be reduced in place.
Pinned = Optional[Collection[Gradient]]

# Up to this mean size, swapping the bytes costs less than having torch move each tensor.
_MOST_BYTES_SWAPPED = 128 << 10


class Delivery(NamedTuple):
    batch: Batch
    gradients: Sequence[Gradient]
    results: Grads
    owns: Sequence[torch.Tensor | None]  # what `.grad` held before, unless it was reduced in place


class Bucket:
    def __init__(self, algorithm: BucketAlgorithm, policy: SyncPolicy, is_only: bool) -> None:
        self.algorithm, self.members, self._policy = algorithm, algorithm.members, policy
        self.missing = 0  # gradients that this backward pass has still to deliver
        self.batch: Batch | None = None  # while it is in flight
        self._grads: Grads = []
        self._is_only, self._is_launched, self._swaps = is_only, False, False
        self._spare: list[torch.Tensor] = []
        self._spare_addresses: list[int] = []
        # There may be thousands of members, so whatever can be is done by `map` or once.
        self.gradients = [member.gradient for member in self.members]
        self._sizes = [member.nbytes for member in self.members]
        self._counts = [member.shape.numel() for member in self.members]
        self._is_small = sum(self._sizes) <= _MOST_BYTES_SWAPPED * len(self)
        device = self.members[0].device
        where, expected = ("is_cpu", True) if device.type == "cpu" else ("device", device)
        self._facts: list[tuple[Callable[[Any], object], Sequence[object]]] = [
            (operator.attrgetter("dtype"), [algorithm.dtype] * len(self)),
            (operator.attrgetter(where), [expected] * len(self)),
            (torch.Tensor.numel, self._counts),
            (torch.Tensor.stride, [member.strides for member in self.members]),
        ]

    def __len__(self) -> int:
        return len(self.members)

    def _locate(self, grads: list[Any]) -> list[int] | None:
        """Their addresses, if the core can take them as they are."""
        try:
            if any(list(map(get, grads)) != expected for get, expected in self._facts):
                return None
            addresses = addresses_of(grads)
        except (AttributeError, RuntimeError):  # one is missing, or sparse
            return None
        return addresses if all(addresses) and not self.algorithm.dtype.is_complex else None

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

    def start_early(self, pinned: Pinned, streams: Streams) -> None:
        """For the hook that delivers the last member. What is unusual waits for the vote."""
        algorithm, grads = self.algorithm, grads_of(self.gradients)
        uses_torch = not algorithm.is_native or self._policy.window > 1
        if uses_torch and (place := algorithm.place(streams)) and len(place[1]) > 1:
            return
        if algorithm.overlaps and (addresses := self._locate(grads)):
            self._prepare(self.members, grads, addresses, pinned, streams)
            if not (self._is_only and self._swaps):
                self._launch()

    def start(self, members: Sequence[Member], pinned: Pinned) -> None:
        """Once the round is certain. It may have been prepared or launched during backward."""
        if not self.batch:
            grads = [member.gradient.grad for member in members]
            self._prepare(members, grads, self._locate(grads), pinned, ())
        if not self._is_launched:
            if self._is_only and self._swaps:
                self._back_up()
            self._launch()

    def _back_up(self) -> None:
        batch = self.batch
        assert batch and batch.places
        if _core.back_up(batch.places.sources, batch.places.targets, self._sizes):
            batch.targets, self._swaps = list(batch.sources), False
            batch.places = Places(batch.places.sources, batch.places.sources, self._counts)

    def _launch(self) -> None:
        batch, self.batch = self.batch, None  # in case it raises
        assert batch
        self.algorithm.start(batch)
        self.batch, self._is_launched = batch, True

    def _prepare(
        self,
        members: Sequence[Member],
        grads: list[Any],
        addresses: list[int] | None,
        pinned: Pinned,
        streams: Streams,
    ) -> None:
        gradients = self.gradients if addresses else [member.gradient for member in members]
        sources: list[Any] = self._policy.prepare(gradients, grads)
        if not (addresses and sources is grads):
            sources, addresses = list(map(self._conform, members, sources)), None
        self._swaps = bool(addresses and self.algorithm.gpu is None) and (
            pinned is not None and (self._is_small or any(each in pinned for each in gradients))
        )
        places = None
        if addresses and self._swaps:
            if not self._spare:
                self._spare = [member.empty(member.dtype) for member in members]
                self._spare_addresses = addresses_of(self._spare)
            targets, places = self._spare, Places(addresses, self._spare_addresses, self._counts)
        elif pinned is None or self.algorithm.is_sparse:
            targets = list(sources)
            places = Places(addresses, addresses, self._counts) if addresses else None
        else:
            targets = [s if s is not g else torch.empty_like(s) for s, g in zip(sources, grads)]
        self.batch, self._grads = Batch(members, sources, targets, streams, places), grads

    def wait_for_result(self) -> bool:
        """Whether the targets have it, for a bucket that has left during backward."""
        handle = self.algorithm.handle if self.algorithm.is_native else None
        if not (handle and handle.wait(give_way=1)):
            return False
        return not (handle.is_withdrawn() or handle.has_overflowed())

    def result_of(self, gradient: Gradient) -> torch.Tensor:
        assert self.batch
        return self.batch.targets[self.gradients.index(gradient)]

    def advance(self) -> bool:
        """Waits for its operation, or has the streams wait. Returns whether another has started."""
        assert self.batch
        if handle := self.algorithm.handle:
            handle.order(cuda.current_stream, own_streams_too=True)
            if handle.has_overflowed():
                handle.resend()
                return True
            if handle.is_withdrawn():
                raise HorovodInternalError(
                    f"a rank was interrupted while {self.algorithm.name} was due"
                )
        return self.algorithm.advance(self.batch)

    def finalize(self, pinned: Pinned) -> Delivery:
        """Puts the results into `.grad`."""
        batch, grads = self.batch, self._grads
        assert batch
        self.algorithm.finalize(batch)
        self.forget()
        if batch.places:
            if self._swaps:
                _core.swap_memory(batch.places.sources, batch.places.targets, self._sizes)
            return Delivery(batch, self.gradients, grads, self._spare)
        owns = [_deliver(*row, pinned) for row in zip(batch.members, grads, batch.targets)]
        gradients = [member.gradient for member in batch.members]
        return Delivery(batch, gradients, grads_of(gradients), owns)

    def forget(self) -> None:
        self.batch, self._grads, self.algorithm.handle = None, [], None
        self._is_launched = False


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
    if grad is None or grad.is_sparse or grad.dtype is not member.dtype or not grad.data_ptr():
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
