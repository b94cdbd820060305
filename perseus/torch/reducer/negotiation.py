"""Layout negotiation: the ranks agree on which gradients are sent, how, and in what order."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from perseus.torch import cuda
from perseus.torch.ops import collectives, objects, tensors
from perseus.torch.ops.options import MAXIMUM
from perseus.torch.reducer.algorithm import Member, Neighbourhood
from perseus.torch.reducer.gradient import Gradient
from perseus.torch.reducer.step_state import Context

# A gradient has its parameter's type (None) or one of these, and is dense or sparse.
_TYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FORMS = list(itertools.product(_TYPES, (False, True)))


def agree_on_progress(context: Context) -> tuple[int, bool]:
    """Takes up that of the rank which has come furthest, since others may have joined.

    Returns the first rank that has not, and whether any wants results that repeat bit for bit.
    """
    step, name = context.step, f"{context.label}.progress"
    own = step.progress(), torch.are_deterministic_algorithms_enabled()
    told = objects.allgather_object(own, name, context.comm, skips_joined=True)
    context.job.comms.arranged_without_some |= len(told) < context.comm.size
    everyone = [progress for progress, _ in told.values()]
    step.adopt(max(everyone, key=lambda x: (x.updates, x.held_steps, x.rounds, bool(x.choice))))
    if any(each.updates != step.updates for each in everyone):
        step.warm_starts.clear()
    return min(told), any(is_deterministic for _, is_deterministic in told.values())


def agree_on_members(
    context: Context, gradients: Sequence[Gradient], root: int
) -> tuple[list[Member], list[Member]]:
    """Those that some rank has seen, in the root's order of arrival, and the other trainable ones.

    They are kept apart, since a gradient that never comes must not hold up those that do.
    """
    comm, label = context.comm, context.label
    by_name = {each.name: each for each in sorted(gradients, key=lambda each: each.name)}
    with objects.refusing_comparison(f"{label}.parameters", comm):
        _claim_gpus(context, gradients)
    described = {name: objects.describe(each.parameter) for name, each in by_name.items()}
    objects.require_same("the optimizer's parameters", described, f"{label}.parameters", comm)
    table = torch.tensor(list(map(_facts, by_name.values())), dtype=torch.bool, device="cpu")
    collectives.allreduce(table, f"{label}.facts", MAXIMUM, in_place=True, wait=True, comm=comm)
    facts = dict(zip(by_name, table.tolist()))

    ordered = sorted(reversed(gradients), key=lambda each: (not each.arrival, each.arrival))
    places = {name: place for place, name in enumerate(context.step.order)}
    ordered.sort(key=lambda each: places.get(each.name, len(places)))
    context.step.order = []
    is_root = context.job.placement.rank == root
    own = [(each.name, _strides(each), each.home) for each in ordered] if is_root else None
    told = objects.allgather_object(
        (own, _other_gpus(context, by_name)), f"{label}.order", comm, skips_joined=True
    )
    elsewhere = [gpus for _, gpus in told.values() if gpus]
    runs: tuple[list[Member], list[Member]] = [], []
    for name, strides, home in told[root][0]:
        is_trainable, is_seen, *flags = facts[name]
        if is_trainable or any(flags):
            gpus = tuple(each.get(name) for each in elsewhere)
            runs[not is_seen].append(_member(by_name[name], strides, flags, home, gpus))
    return runs


def _other_gpus(context: Context, by_name: Mapping[str, Gradient]) -> dict[str, int]:
    """The parameters that are on another GPU than this rank's first."""
    usual = None, context.job.engine.first_gpu()
    gpus = {name: cuda.device_of(each.parameter) for name, each in by_name.items()}
    return {name: gpu for name, gpu in gpus.items() if gpu is not None and gpu not in usual}


def _facts(gradient: Gradient) -> list[bool]:
    grad, parameter = gradient.grad, gradient.parameter
    form = None
    if grad is not None:
        form = None if grad.dtype is parameter.dtype else grad.dtype, grad.is_sparse
    is_seen = grad is not None or gradient.arrival > 0
    return [parameter.requires_grad, is_seen, *(form == each for each in _FORMS)]


def _member(
    gradient: Gradient,
    strides: tuple[int, ...],
    flags: list[bool],
    home: int | None,
    other_gpus: tuple[int | None, ...],
) -> Member:
    parameter: Any = gradient.parameter
    tensors.require_dense(parameter)
    found = itertools.compress(_FORMS, flags)
    forms = frozenset((dtype or parameter.dtype, is_sparse) for dtype, is_sparse in found)
    forms = forms or frozenset([(getattr(parameter, "grad_dtype", None) or parameter.dtype, False)])
    dtype = functools.reduce(torch.promote_types, {dtype for dtype, _ in forms})
    is_sparse, gpu = all(is_sparse for _, is_sparse in forms), cuda.device_of(parameter)
    where = None if gpu is None else Neighbourhood(home, other_gpus)
    return Member(
        gradient, parameter.shape, strides, dtype, parameter.device, gpu, where, is_sparse, forms
    )


def _claim_gpus(context: Context, gradients: Sequence[Gradient]) -> None:
    """Here an error reaches all ranks at once; in a hook it would leave the others waiting."""
    in_use = [each for each in gradients if each.is_dirty or each.parameter.requires_grad]
    for gpu in dict.fromkeys(cuda.device_of(each.parameter) for each in in_use):
        if gpu is not None:
            context.job.engine.claim_gpu(gpu)


def _strides(gradient: Gradient) -> tuple[int, ...]:
    """Those that autograd gives a gradient: the parameter's own, unless they leave gaps."""
    like = gradient.parameter if gradient.view is None else gradient.view
    if like.layout is not torch.strided:
        return ()
    return like.stride() if like.is_contiguous() else torch.empty_like(like, device="meta").stride()
