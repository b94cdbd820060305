"""The calls that DDP makes on CUDA and NCCL, with `gradient_as_bucket_view=True`.

Each gradient is copied into its bucket as it arrives. A full bucket is reduced in FP32 on NCCL's
stream, for which the default stream waits at the end of backward. The host never waits.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from gpu_simulation_device import DEFAULT_STREAM, Device
from gpu_simulation_training import forward_and_backward

_FIRST_BUCKET_BYTES, _BUCKET_BYTES = 1 << 20, 25 << 20


def _order_of_arrival(model: nn.Module) -> list[torch.Tensor]:
    """DDP rebuilds its buckets by it, after the first step."""
    order: list[torch.Tensor] = []
    hooks = [each.register_post_accumulate_grad_hook(order.append) for each in model.parameters()]
    forward_and_backward(model)
    for hook in hooks:
        hook.remove()
    return order


def _buckets(parameters: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The tensor that fills a bucket closes it."""
    members, room = [], _FIRST_BUCKET_BYTES
    for parameter in parameters:
        members.append(parameter)
        room -= parameter.nbytes
        if room <= 0 or parameter is parameters[-1]:
            yield members
            members, room = [], _BUCKET_BYTES


class DdpSchedule:
    def __init__(self, model: nn.Module, device: Device) -> None:
        self._model, self._device = model, device
        with device:
            self._stream, self._communicator = device.new_stream(), device.new_communicator()
        for members in _buckets(_order_of_arrival(model)):
            counts = [each.numel() for each in members]
            bucket = torch.empty(sum(counts))
            for member, view in zip(members, bucket.split(counts)):
                filled = bucket if member is members[-1] else None
                hook = functools.partial(self._deliver, view, filled)
                member.register_post_accumulate_grad_hook(hook)

    def _deliver(
        self, view: torch.Tensor, filled: torch.Tensor | None, parameter: torch.Tensor
    ) -> None:
        assert parameter.grad is not None
        self._device.copy(view, parameter.grad)
        if filled is not None:
            self._device.make_wait(self._stream, DEFAULT_STREAM)
            self._device.allreduce(filled, self._communicator, self._stream)

    def forward_and_backward(self) -> None:
        with self._device:
            forward_and_backward(self._model)
            self._device.make_wait(DEFAULT_STREAM, self._stream)
