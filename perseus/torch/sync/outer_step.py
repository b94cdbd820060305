"""One exchange of local steps, from its start to its outer step."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch

from perseus._core import Kind
from perseus.runtime.communicators import Communicator
from perseus.settings import AUTO, Settings
from perseus.torch.ops import collectives, handles
from perseus.torch.ops.options import AVERAGE, ReduceOptions
from perseus.torch.reducer import noise
from perseus.torch.reducer.algorithm import addresses_of
from perseus.torch.reducer.config import Choice, Link
from perseus.torch.reducer.outer_state import Exchange, OuterState
from perseus.torch.reducer.residual import wide_type
from perseus.torch.reducer.step_state import Context

Weights = Mapping[str, torch.Tensor]


def wide_copy(weight: torch.Tensor) -> torch.Tensor:
    return weight.to(wide_type(weight.dtype), copy=True, memory_format=torch.contiguous_format)


def begin(context: Context, name: str, weights: Weights, due: int) -> Exchange:
    """It goes through host memory: on a GPU's lanes, the next gradients would wait behind it."""
    state, settings = context.step.outer, context.job.settings
    snapshots = {key: wide_copy(each) for key, each in weights.items()}
    changes = {key: (state.shared[key] - each).cpu() for key, each in snapshots.items()}
    exchange = Exchange(due, snapshots, changes)
    for dtype in dict.fromkeys(each.dtype for each in changes.values()):
        sent = {key: each for key, each in changes.items() if each.dtype is dtype}
        reduction, tensors = _options(context, settings).for_type(dtype), list(sent.values())
        places, counts = addresses_of(tensors), [x.numel() * reduction.parts for x in tensors]
        noises = [noise.in_round(noise.of(key), state.steps) for key in sent]
        exchange.handles.append(
            context.everyone.channel.allreduce_bucket(
                reduction.core,
                f"{name}, {dtype}",
                places,
                places,
                counts,
                noises,
                None,
                tensors,
                False,
            )
        )
    return exchange


def _options(context: Context, settings: Settings) -> ReduceOptions:
    """An automatic choice goes by gradients and by backward, so a fixed one takes its place."""
    if settings.gradient_scale == AUTO:
        settings = Settings()
    bits = 8 if settings.wire_bits == AUTO else None
    config = dataclasses.replace(context.config, predivide=1.0)
    return config.bucket_options(settings, torch.float32, Link.HOST, Choice(), bits)


def apply(state: OuterState, exchange: Exchange, weights: Weights, settings: Settings) -> None:
    """No operation both multiplies and adds: some processors would fuse that, and ranks differ."""
    exchange.wait()
    for key in exchange.changes.keys() & weights.keys():
        weight, shared = weights[key], state.shared[key]
        update = exchange.changes[key].to(weight.device)
        if settings.outer_momentum:
            momentum = state.momentum.setdefault(key, torch.zeros_like(update))
            update.add_(
                momentum.mul_(settings.outer_momentum).add_(update) * settings.outer_momentum
            )
        shared.sub_(update.mul_(settings.outer_lr))
        # What this host has learnt meanwhile stays.
        weight.copy_(exchange.snapshots[key].to(weight.device).sub_(weight).neg_().add_(shared))


def average(weights: Weights, name: str, comm: Communicator, share: float = 1.0) -> None:
    """Exactly. This rank's weights count `share` times."""
    copies = [wide_copy(each).cpu() for each in weights.values()]
    copies = [each.mul_(share) if share else each.zero_() for each in copies]

    def start(members: Communicator) -> list[handles.Handle]:
        return [collectives.allreduce(x, None, AVERAGE, True, comm=members) for x in copies]

    handles.group(Kind.ALLREDUCE, name, start, comm, wait=True).result()
    for weight, mean in zip(weights.values(), copies):
        weight.copy_(mean)
