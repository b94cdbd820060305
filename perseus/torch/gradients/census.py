"""The ranks' common view of a set of gradients: which are sent, how, and in what order."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from perseus.job.communicators import Communicator
from perseus.job.startup import Job
from perseus.torch import cuda
from perseus.torch.gradients.bucket import Member, Origin
from perseus.torch.gradients.gradient import Gradient
from perseus.torch.gradients.layout import Layout
from perseus.torch.ops import collectives, objects, tensors
from perseus.torch.ops.options import MAXIMUM


@dataclasses.dataclass(frozen=True)
class _Facts:
    """Each is true if it is true on any rank."""

    fresh: bool
    trainable: bool
    seen: bool
    sparse: bool
    dense: bool


def agree_on_layout(origin: Origin, gradients: Sequence[Gradient]) -> tuple[Layout, set[Gradient]]:
    """All ranks call this together. Also returns the gradients that are fresh on any rank."""
    job, comm, label = origin.job, origin.comm, origin.label
    by_name = {gradient.name: gradient for gradient in gradients}
    with objects.refusing_comparison(f"{label}.parameters", comm):
        _claim_gpu(job, gradients)
    described = {name: objects.describe(each.parameter) for name, each in by_name.items()}
    objects.require_same("the optimizer's parameters", described, f"{label}.parameters", comm)
    facts = _pool_facts(comm, label, [by_name[name] for name in sorted(by_name)])

    # The first rank's order of arrival; then, last first, the parameters that it has not seen.
    ordered = sorted(reversed(gradients), key=lambda each: (not each.arrival, each.arrival))
    layouts = [(each.name, _dense_strides(each.parameter)) for each in ordered]
    layouts = _of_first_rank(job, comm, f"{label}.order", layouts)

    loose = []
    # A gradient that never comes must not hold up a bucket of those that do.
    seen: list[Member] = []
    unseen: list[Member] = []
    for name, strides in layouts:
        gradient, known = by_name[name], facts[name]
        gradient.bucket = None
        if not (known.fresh or known.trainable):
            continue
        tensors.require_dense(gradient.parameter)
        if known.sparse or origin.method.compressor:
            loose.append((gradient, known.sparse and not known.dense))
        else:
            (seen if known.seen else unseen).append(Member.of(gradient, strides))
    fresh = {by_name[name] for name, known in facts.items() if known.fresh}
    return Layout(origin, (seen, unseen), loose), fresh


def _of_first_rank(job: Job, comm: Communicator, name: str, value: Any) -> Any:
    """A broadcast whose root is the first rank that has not joined."""
    present = objects.allgather_object(None, name, comm, skips_joined=True)
    job.comms.arranged_without_some |= len(present) < comm.size
    root = min(present)
    own = value if job.placement.rank == root else None
    return objects.allgather_object(own, name, comm, skips_joined=True)[root]


def _claim_gpu(job: Job, gradients: Sequence[Gradient]) -> None:
    """Here an error reaches all ranks at once; in a hook it would leave the others waiting."""
    in_use = [each for each in gradients if each.fresh or each.parameter.requires_grad]
    for gpu, name in {cuda.device_of(each.parameter): each.name for each in in_use}.items():
        try:
            if gpu is not None:
                job.engine.claim_gpu(gpu)
        except ValueError as error:
            raise ValueError(f"{name!r}: {error}") from None


def _dense_strides(parameter: torch.Tensor) -> tuple[int, ...]:
    """The strides that autograd gives a gradient: the parameter's own, unless they leave gaps."""
    if parameter.layout is not torch.strided:
        return ()
    return parameter.stride() if parameter.is_contiguous() else torch.empty_like(parameter).stride()


def _pool_facts(comm: Communicator, label: str, gradients: Sequence[Gradient]) -> dict[str, _Facts]:
    rows = []
    for gradient in gradients:
        grad = gradient.parameter.grad
        has_grad = grad is not None
        sparse = grad is not None and grad.is_sparse
        seen = has_grad or gradient.arrival > 0
        trainable = gradient.parameter.requires_grad
        rows.append([gradient.fresh and has_grad, trainable, seen, sparse, has_grad and not sparse])
    table = torch.tensor(rows, dtype=torch.bool, device="cpu")
    collectives.allreduce(table, f"{label}.facts", MAXIMUM, in_place=True, wait=True, comm=comm)
    return {gradient.name: _Facts(*row) for gradient, row in zip(gradients, table.tolist())}
