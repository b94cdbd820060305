"""PERSEUS_ACCUMULATE_N_STEPS: all steps but the last of a window only hold their gradients.

The last one merges what is held into `.grad` before it is sent. So whatever the program does to
its gradients after backward, such as clipping, it does to the mean, as with one large batch.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence

import torch

from perseus.job.communicators import Communicator
from perseus.torch.gradients import loose
from perseus.torch.gradients.carry import Amount, add_into, finite_marks, wide_type
from perseus.torch.gradients.course import Course
from perseus.torch.gradients.gradient import Gradient, Merge
from perseus.torch.ops import collectives
from perseus.torch.ops.options import MAXIMUM


def hold(
    gradients: Sequence[Gradient],
    sparse: Container[Gradient],
    course: Course,
    name: str,
    comm: Communicator,
) -> None:
    """A round that sends no gradient. One that is not finite on a rank becomes so on all, or only
    that rank's GradScaler would skip the step.
    """
    sums = {}
    for gradient in gradients:
        grad = gradient.parameter.grad
        if gradient.fresh and grad is not None and gradient.merge is not Merge.DONE:
            sums[gradient] = _sum_with_held(gradient, grad.detach(), course.loss_scale)
    bad = _not_finite(sums)
    flags = torch.tensor([each in bad for each in gradients], dtype=torch.bool, device="cpu")
    collectives.allreduce(flags, name, MAXIMUM, in_place=True, wait=True, comm=comm)
    for gradient, is_bad in zip(gradients, flags.tolist()):
        if is_bad:
            _spoil(gradient.parameter, gradient in sparse)
        if is_bad or gradient in sums:
            course.propose(gradient.held, None if is_bad else sums[gradient])
            gradient.merge = Merge.DONE
        gradient.own_is_finite, gradient.result_is_finite = gradient not in bad, not is_bad
        gradient.fresh, gradient.reduced = False, gradient.parameter.grad


def _sum_with_held(gradient: Gradient, grad: torch.Tensor, scale: float) -> Amount:
    held, dtype = gradient.held.kept, wide_type(grad.dtype)
    factor = held.factor_to(scale) if held else 0.0
    if grad.is_sparse or (held and held.tensor.is_sparse):
        own = grad.to(dtype, copy=True)
        return Amount(_add(own, held.tensor * factor) if held else own, scale)
    memory = gradient.held.memory_for(grad.numel(), dtype, grad.device)
    add_into(memory.view(grad.shape), grad, held, factor)
    return Amount(memory.view(grad.shape), scale, memory)


def _add(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    total = second + first if first.is_sparse else first + second
    return total.coalesce() if total.is_sparse else total


def _not_finite(sums: dict[Gradient, Amount]) -> set[Gradient]:
    bad = set()
    by_device: dict[torch.device, list[Gradient]] = {}
    for gradient, amount in sums.items():
        if not amount.tensor.is_sparse:
            by_device.setdefault(amount.tensor.device, []).append(gradient)
        elif not loose.is_finite(amount.tensor):
            bad.add(gradient)
    for gradients in by_device.values():
        marks = finite_marks([sums[gradient].tensor for gradient in gradients])
        bad.update(each for each, is_nan in zip(gradients, marks.isnan().tolist()) if is_nan)
    return bad


def _spoil(parameter: torch.Tensor, is_sparse: bool) -> None:
    if is_sparse:
        row = parameter.new_full((1, *parameter.shape[1:]), math.nan)
        first = parameter.new_zeros((1, 1), dtype=torch.int64)
        parameter.grad = torch.sparse_coo_tensor(first, row, parameter.shape, check_invariants=True)
    else:
        parameter.grad = torch.full_like(parameter, math.nan)


def recall_unused(gradients: Iterable[Gradient], course: Course) -> None:
    """Gives a gradient of zero to the parameters that only the window's earlier steps used."""
    for gradient in gradients if course.window > 1 and not course.holds else ():
        held, parameter = gradient.held.kept, gradient.parameter
        if held and gradient.merge is Merge.NOT_YET and held.tensor.shape == parameter.shape:
            if parameter.grad is None:
                like = held.tensor if held.tensor.is_sparse else parameter
                parameter.grad = torch.zeros_like(like, dtype=parameter.dtype)
            gradient.fresh = True


def merge(gradients: Iterable[Gradient], course: Course) -> None:
    """Makes each `.grad` this rank's mean over the window."""
    course.is_open = True
    for gradient in gradients:
        state, gradient.merge = gradient.merge, Merge.DONE
        grad, held = gradient.parameter.grad, gradient.held.kept
        if state is Merge.DONE or grad is None:
            continue
        grad = grad.detach()
        if state is Merge.REOPENED or held is None or held.tensor.shape != grad.shape:
            grad.div_(course.window)
        elif grad.is_sparse:
            total = _add(
                grad.to(held.tensor.dtype), held.tensor * held.factor_to(course.loss_scale)
            )
            gradient.parameter.grad = (total / course.window).to(grad.dtype)
        else:
            # In the wide type, since 16 bits may hold the mean and not the sum.
            total = grad.to(wide_type(grad.dtype))
            total.add_(held.tensor.to(grad.device), alpha=held.factor_to(course.loss_scale))
            grad.copy_(total.div_(course.window))


def reopen(gradient: Gradient, grad: torch.Tensor | None, course: Course) -> None:
    """Before one more backward pass adds to a gradient that a round has dealt with."""
    if grad is None or course.holds:
        gradient.merge = Merge.NOT_YET
    elif gradient.merge is Merge.DONE:
        grad.detach().mul_(course.window)
        gradient.merge, gradient.fresh = Merge.REOPENED, True
