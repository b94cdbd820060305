"""Attributes of Horovod's optimizer that other code reads, private ones among them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch

from perseus.runtime import current
from perseus.torch.compat import names
from perseus.torch.horovod import reductions
from perseus.torch.horovod.optimizer_options import ranks_of
from perseus.torch.horovod.process_sets import ProcessSet, global_process_set
from perseus.torch.horovod.wrapping import Wrapping
from perseus.torch.optim.extensions import parameters_of


class _Computed:
    """Unlike a property, it gives way to whatever is assigned, which then has no effect."""

    def __init__(self, compute: Callable[[Wrapping], Any]) -> None:
        self._compute = compute

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        return self if optimizer is None else self._compute(optimizer._wrapping)


def _option(field: str) -> property:
    """All ranks must assign it alike."""
    return property(
        lambda optimizer: getattr(optimizer._wrapping.options, field),
        lambda optimizer, value: optimizer._wrapping.configure(**{field: value}),
    )


def _get_process_set(optimizer: Any) -> ProcessSet:
    ranks = optimizer._wrapping.options.ranks
    if ranks is None:
        return global_process_set
    process_set, listing = ProcessSet(ranks), current.job().comms.by_ranks.get(ranks)
    process_set.process_set_id = listing.id if listing else None
    return process_set


def _handles_scaling(wrapping: Wrapping) -> bool:
    """GradScaler then calls step() even after an overflow, which with Adasum one rank may see."""
    return wrapping.combines_updates or getattr(wrapping.plain, names.HANDLES_SCALING, False)


def _allreduce_grad_async(optimizer: Any, p: torch.Tensor) -> tuple[Any, Any]:
    """Starts to reduce one gradient as it is now. Returns a handle, and the compressor's context.

    It works on a copy: a program that leaves the waiting to the optimizer, through `_handles`, gets
    the optimizer's own reduction, which this one must not disturb.
    """
    if p.grad is None:
        p.grad = torch.zeros_like(p)
    grad, options = p.grad.detach(), optimizer._wrapping.options
    name = f"gradient of {optimizer._wrapping.tracker.name_all()[p]}"
    process_set = optimizer.process_set
    if grad.is_sparse and not options.sparse_as_dense:
        return reductions.sparse_allreduce_async(grad, name, options.op, process_set), None
    sent, context = options.compression.compress(grad.to_dense() if grad.is_sparse else grad)
    factors = 1 / options.predivide, options.predivide
    handle = reductions.allreduce_async_(
        sent.clone(), None, name, options.op, *factors, process_set
    )
    return handle.then(sent.copy_), context


def find_duplicates(lst: Iterable[Any]) -> set[Any]:
    return {item for item, count in collections.Counter(lst).items() if count > 1}


ATTRIBUTES = {
    "op": _option("op"),
    "gradient_predivide_factor": _option("predivide"),
    "sparse_as_dense": _option("sparse_as_dense"),
    "_compression": _option("compression"),
    "process_set": property(
        _get_process_set,
        lambda optimizer, value: optimizer._wrapping.configure(ranks=ranks_of(value)),
    ),
    "_should_synchronize": property(
        lambda optimizer: not optimizer._wrapping.skips_synchronize,
        lambda optimizer, value: setattr(optimizer._wrapping, "skips_synchronize", not value),
    ),
    "_synchronized": property(
        lambda optimizer: optimizer._wrapping.synchronized,
        lambda optimizer, value: setattr(optimizer._wrapping, "synchronized", value),
    ),
    "find_duplicates": staticmethod(find_duplicates),
    "_allreduce_grad_async": _allreduce_grad_async,
    "_handles": _Computed(lambda wrapping: {}),
    "_parameter_names": _Computed(lambda each: {**each.tracker.names, **each.tracker.name_all()}),
    "_requires_update": _Computed(
        lambda wrapping: {each for each in parameters_of(wrapping.plain) if each.requires_grad}
    ),
    names.HANDLES_SCALING: _Computed(_handles_scaling),
}
