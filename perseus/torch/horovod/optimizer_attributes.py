"""Attributes of Horovod's optimizer that other code reads, private ones among them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

from perseus.job import current
from perseus.torch.horovod.compression import Compression
from perseus.torch.horovod.process_sets import ProcessSet, global_process_set
from perseus.torch.horovod.wrapping import Wrapping, parameters_of


class _Computed:
    """Unlike a property, it gives way to whatever is assigned, which then has no effect."""

    def __init__(self, compute: Callable[[Wrapping], Any]) -> None:
        self._compute = compute

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        return self if optimizer is None else self._compute(optimizer._wrapping)


def _process_set(wrapping: Wrapping) -> ProcessSet:
    ranks = wrapping.method.ranks
    if ranks is None:
        return global_process_set
    process_set, listing = ProcessSet(ranks), current.job().comms.by_ranks.get(ranks)
    process_set.process_set_id = listing.id if listing else None
    return process_set


def _compression(wrapping: Wrapping) -> Any:
    method = wrapping.method
    return method.compressor or (Compression.none if method.wire is None else Compression.fp16)


def find_duplicates(lst: Iterable[Any]) -> set[Any]:
    return {item for item, count in collections.Counter(lst).items() if count > 1}


ATTRIBUTES = {
    "process_set": _Computed(_process_set),
    "gradient_predivide_factor": _Computed(lambda wrapping: wrapping.method.predivide),
    "sparse_as_dense": _Computed(lambda wrapping: wrapping.method.sparse_as_dense),
    "find_duplicates": staticmethod(find_duplicates),
    "_compression": _Computed(_compression),
    "_handles": _Computed(lambda wrapping: {}),
    "_parameter_names": _Computed(lambda wrapping: {each: name for name, each in wrapping.named}),
    "_requires_update": _Computed(
        lambda wrapping: {each for each in parameters_of(wrapping.plain) if each.requires_grad}
    ),
    "_should_synchronize": _Computed(lambda wrapping: not wrapping.skips_synchronize),
    "_synchronized": _Computed(lambda wrapping: wrapping.synchronized),
    # GradScaler then calls step() even after an overflow, which with Adasum only one rank may see.
    "_step_supports_amp_scaling": _Computed(
        lambda wrapping: (
            wrapping.method.adasum or getattr(wrapping.plain, "_step_supports_amp_scaling", False)
        )
    ),
}
