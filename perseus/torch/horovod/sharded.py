"""ShardedOptimizer."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from perseus.torch.horovod import reduce_ops
from perseus.torch.horovod.compression import Compression
from perseus.torch.horovod.optimizer import DistributedOptimizer
from perseus.torch.horovod.process_sets import ProcessSet, global_process_set
from perseus.torch.horovod.wrapping import NamedParameters
from perseus.torch.optim.extensions import parameters_of, plain_of
from perseus.torch.optim.lamb import LAMB
from perseus.torch.optim.shards import Shards, require_shardable
from perseus.torch.optim.substitution import Substitution

_BY_ELEMENT = "SGD Adam AdamW Adamax Adagrad Adadelta RMSprop NAdam RAdam ASGD Rprop"
_SHARDABLE = {LAMB, *(getattr(torch.optim, name) for name in _BY_ELEMENT.split())}


def _require_elementwise(plain: Any) -> None:
    """Torch wraps `step` in each class that has an instance, so it is the function that counts."""
    step = inspect.unwrap(type(plain).step)
    is_known = any(
        isinstance(plain, kind) and inspect.unwrap(kind.step) is step for kind in _SHARDABLE
    )
    if not (is_known or getattr(plain, "is_elementwise", False)):
        raise ValueError(
            f"{type(plain).__name__} cannot be sharded, since its update of an element may depend "
            f"on other elements. These can: LAMB, {_BY_ELEMENT.replace(' ', ', ')}, and a class of "
            "your own that sets `is_elementwise = True`"
        )
    if any(group.get("differentiable") for group in plain.param_groups):
        raise ValueError("a differentiable optimizer cannot be sharded")


def ShardedOptimizer(
    optimizer: torch.optim.Optimizer,
    named_parameters: NamedParameters | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = reduce_ops.Average,
    gradient_predivide_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """As `hvd.DistributedOptimizer`, but each rank keeps and updates only its share of the state.

    All ranks must call `state_dict()`, which gives the plain optimizer's. After backward, a large
    `.grad` has this rank's share and the whole gradient's 2-norm; `synchronize()` makes it whole.
    """
    plain = plain_of(optimizer)
    _require_elementwise(plain)
    require_shardable(parameters_of(plain))
    if op == reduce_ops.Adasum:
        raise ValueError("op=Adasum cannot be sharded, since each rank makes the whole update")
    sharded = DistributedOptimizer(
        plain,
        named_parameters,
        compression,
        backward_passes_per_step,
        op,
        gradient_predivide_factor,
        process_set=process_set,
    )
    wrapping, substitution = sharded._wrapping, Substitution.of(plain)
    wrapping.configure(shards=True)
    substitution.shards = substitution.shards or Shards(wrapping.reducer, wrapping.label.text())
    substitution.shards.reducer = wrapping.reducer
    return sharded
