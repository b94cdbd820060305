"""One exchange of local steps, from its start to its outer step."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import torch

from perseus._core import Kind, ReduceOp
from perseus.runtime.communicators import Communicator
from perseus.settings import AUTO, Settings
from perseus.torch.ops import collectives, handles
from perseus.torch.ops.options import AVERAGE, ReduceOptions
from perseus.torch.reducer import noise
from perseus.torch.reducer.algorithm import addresses_of
from perseus.torch.reducer.config import Choice, Link
from perseus.torch.reducer.outer_state import Exchange, Named
from perseus.torch.reducer.residual import wide_type
from perseus.torch.reducer.step_state import Context, OptimizerState
from perseus.torch.reducer.vote import Vote

_POOL = ReduceOptions(ReduceOp.MAX, is_gradient=True).for_type(torch.int64).core


def read(optimizer: OptimizerState, parameter: torch.Tensor) -> torch.Tensor:
    """A copy of the weight, in FP32 at least."""
    weight = optimizer.exact_weight(parameter)
    return weight.to(wide_type(weight.dtype), copy=True, memory_format=torch.contiguous_format)


def write(optimizer: OptimizerState, parameter: torch.Tensor, value: torch.Tensor) -> None:
    weight = optimizer.exact_weight(parameter).copy_(value)
    if weight.dtype is not parameter.dtype:
        parameter.detach().copy_(weight)


def begin(context: Context, name: str, parameters: Named, due: int, digest: int) -> Exchange:
    """It goes through host memory: on a GPU's lanes, the next gradients would wait behind it."""
    state, optimizer, comm = context.step.outer, context.get_state(), context.everyone
    snapshots = {key: read(optimizer, each) for key, each in parameters.items()}
    changes = {key: (state.shared[key] - each).cpu() for key, each in snapshots.items()}
    restarts = [key for key, x in parameters.items() if key in state.loaded or not x.requires_grad]
    state.loaded -= parameters.keys()
    table = torch.tensor([digest, -digest, *(key in restarts for key in changes)], device="cpu")
    at, count = table.data_ptr(), len(table)
    handle = comm.channel.allreduce(
        _POOL, f"{name}, table", (count,), at, at, count, None, table, False
    )
    exchange = Exchange(due, snapshots, changes, restarts, [], [handle], table)
    for dtype in dict.fromkeys(each.dtype for each in changes.values()):
        sent = {key: each for key, each in changes.items() if each.dtype is dtype}
        reduction, tensors = _options(context).for_type(dtype), list(sent.values())
        places, counts = addresses_of(tensors), [x.numel() * reduction.parts for x in tensors]
        noises = [noise.in_round(noise.of(key), state.steps) for key in sent]
        handle = comm.channel.allreduce_bucket(
            reduction.core,
            f"{name}, {dtype}",
            places,
            places,
            counts,
            noises,
            None,
            tensors,
            False,
            sent,
        )
        exchange.handles.append(handle)
    return exchange


def _options(context: Context) -> ReduceOptions:
    """An automatic choice goes by gradients and by backward, so a fixed one takes its place."""
    settings = Settings() if context.job.settings.gradient_scale == AUTO else context.job.settings
    config = dataclasses.replace(context.config, predivide=1.0)
    return config.bucket_options(settings, torch.float32, Link.HOST, Choice(), chosen_bits=8)


def apply(context: Context, name: str, exchange: Exchange, parameters: Named) -> None:
    """All ranks call this, once it has come."""
    state, optimizer = context.step.outer, context.get_state()
    restarted = [exchange.snapshots[key] for key in exchange.restarts]
    means = dict(zip(exchange.restarts, _means(restarted, name, context.everyone)))
    # The ranks of a host must stay alike, also if only one of them has loaded weights.
    flags = bytes(key in exchange.overwritten for key in exchange.snapshots)
    if context.comm.size > 1:
        vote = Vote(context.comm, f"{name}, overwritten", (), (), used=flags)
        vote.handle.wait()
        flags = bytes(vote.used)
    for (key, snapshot), is_overwritten in zip(exchange.snapshots.items(), flags):
        parameter, shared = parameters.get(key), state.shared.get(key)
        if parameter is None or shared is None or shared.shape != snapshot.shape:
            continue  # it has been removed or replaced
        if key in means:
            shared.copy_(means[key])
            state.momentum.pop(key, None)
        else:
            shared.sub_(_update(context, key, exchange.changes[key].to(shared.device)))
        if not is_overwritten:  # what this host has learnt meanwhile stays
            own = read(optimizer, parameter).sub_(snapshot.to(shared.device))
            write(optimizer, parameter, own.add_(shared))
        if key in means and not parameter.requires_grad:
            del state.shared[key]


def _update(context: Context, key: str, change: torch.Tensor) -> torch.Tensor:
    """No operation both multiplies and adds: some processors would fuse that, and ranks differ."""
    settings, momenta = context.job.settings, context.step.outer.momentum
    if decay := settings.outer_momentum:
        momenta[key] = momenta[key].mul_(decay).add_(change) if key in momenta else change.clone()
        change.add_(momenta[key] * decay)
    return change.mul_(settings.outer_lr)


def average(
    optimizer: OptimizerState, parameters: Named, name: str, comm: Communicator, share: float = 1.0
) -> None:
    """Exactly. This rank's weights count `share` times."""
    own = (read(optimizer, each) for each in parameters.values())
    means = _means((x.mul_(share) if share else x.zero_() for x in own), name, comm)
    for parameter, mean in zip(parameters.values(), means):
        write(optimizer, parameter, mean)


def _means(tensors: Iterable[torch.Tensor], name: str, comm: Communicator) -> list[torch.Tensor]:
    on_host = [each.cpu() for each in tensors]

    def start(members: Communicator) -> list[handles.Handle]:
        return [collectives.allreduce(each, None, AVERAGE, comm=members) for each in on_host]

    return list(handles.group(Kind.ALLREDUCE, name, start, comm, True).result()) if on_host else []
