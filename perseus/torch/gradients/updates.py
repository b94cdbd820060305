"""Adasum in an optimizer: each rank steps with its own gradients, and the changes are combined."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from perseus._core import Kind
from perseus.job.communicators import Communicator
from perseus.torch.gradients.gradient import Compressor
from perseus.torch.gradients.reducer import Reducer
from perseus.torch.ops import collectives, handles
from perseus.torch.ops.options import ReduceOptions


def is_told_to_skip(optimizer: Any) -> bool:
    """GradScaler calls a fused optimizer even on a step to skip, and tells it so. One with master
    weights may also have scaled the loss itself.
    """
    overflows = getattr(optimizer, "_overflows", None)
    return bool(getattr(optimizer, "found_inf", False)) or bool(overflows and overflows())


@contextlib.contextmanager
def combining(
    reducer: Reducer, options: ReduceOptions, compressor: Compressor, comm: Communicator
) -> Iterator[None]:
    """Around a step. If that fails on any rank, all ranks raise and keep their old weights."""
    name = f"{reducer.label}.updates"
    in_order = (each.parameter for each in sorted(reducer.gradients, key=lambda each: each.name))
    weights = [each.detach() for each in in_order if each.requires_grad or each.grad is not None]
    before = [each.clone() for each in weights]
    try:
        with handles.refusing(Kind.ALLREDUCE, name, comm):
            yield
            changes = [compressor.compress(now.sub_(old)) for now, old in zip(weights, before)]

        def start(collector: Communicator) -> list[handles.Handle]:
            return [
                collectives.allreduce(each, None, options, True, comm=collector)
                for each, _ in changes
            ]

        combined = handles.group(Kind.ALLREDUCE, name, start, comm, wait=True).result()
        for old, change, (_, context) in zip(before, combined, changes):
            old.add_(compressor.decompress(change, context))
    finally:
        for now, old in zip(weights, before):
            now.copy_(old)


@contextlib.contextmanager
def unscaling(optimizer: Any) -> Iterator[bool]:
    """Does for GradScaler what a fused optimizer would. Yields whether to take the step.

    Left to itself, the scaler would skip `step()` on the ranks that overflowed, and only there.
    """
    attributes = vars(optimizer)
    if "found_inf" not in attributes or getattr(optimizer, "_step_supports_amp_scaling", False):
        yield True
        return
    given = {name: attributes.pop(name) for name in ("grad_scale", "found_inf")}
    try:
        if given["grad_scale"] is not None:
            for group in optimizer.param_groups:
                for grad in (each.grad for each in group["params"] if each.grad is not None):
                    grad.detach().div_(given["grad_scale"].to(grad.device).reshape(()))
        yield not given["found_inf"]
    finally:
        attributes.update(given)
