"""Each gradient's place in DDP's buckets, where it is reduced. DDP then hands it to `.grad`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from perseus.torch.ops import shards
from perseus.torch.reducer.gradient import Gradient


class DdpBucket(NamedTuple):
    buffer: torch.Tensor
    gradients: list[Gradient]
    views: list[torch.Tensor]

    def result(self) -> torch.Tensor:
        return self.gradients[0].view if self.buffer.is_sparse else self.buffer  # type: ignore[return-value]


class Views:
    def __init__(self, gradients: Sequence[Gradient]) -> None:
        self._by_id = {id(each.parameter): each for each in gradients}
        self._known: dict[int, DdpBucket] = {}
        self._orders: dict[int, list[Gradient]] = {}
        # DDP sorts its buckets anew once it has seen in which order gradients come.
        self.were_rearranged = False

    def point_at(self, bucket: Any) -> DdpBucket:
        index, buffer = bucket.index(), bucket.buffer()
        known = self._known.get(index)
        # What is known keeps its memory, so an equal address is the same bucket.
        if not known or buffer.is_sparse or known.buffer.data_ptr() != buffer.data_ptr():
            parameters = bucket.parameters()
            views = [buffer] if buffer.is_sparse else _cut(buffer, parameters)
            known = DdpBucket(buffer, [self._by_id[id(each)] for each in parameters], views)
            self.were_rearranged |= known.gradients != self._orders.get(index)
            self._orders[index], self._known[index] = known.gradients, known
            if buffer.is_sparse:
                del self._known[index]
        for gradient, view in zip(known.gradients, known.views):
            gradient.view, gradient.home = view, index
        return known

    def end_pass(self) -> None:
        for gradient in self._by_id.values():
            gradient.view = gradient.result = None

    def forget_buckets(self) -> None:
        self._known.clear()
        self.end_pass()


def _cut(buffer: torch.Tensor, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """As DDP does. `bucket.gradients()` would ignore a parameter's strides."""
    if parameters[0].is_complex() and not buffer.is_complex():
        buffer = torch.view_as_complex(buffer.view(-1, 2))
    return [
        part.as_strided(x.shape, x.stride()) if shards.has_no_gaps(x) else part.view(x.shape)
        for x, part in zip(parameters, buffer.split([each.numel() for each in parameters]))
    ]
