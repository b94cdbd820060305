"""For large batches and large models: sharded state, LAMB, O2 precision, and settings in code."""

import importlib
from typing import TYPE_CHECKING

from perseus.settings import Half, Mode, PowerSgd, Wire
from perseus.strategy import Strategy
from perseus.torch.optim.lamb import LAMB
from perseus.torch.optim.o2 import master_params, mixed_precision

if TYPE_CHECKING:
    from perseus.torch.horovod.sharded import ShardedOptimizer

__all__ = [
    "LAMB",
    "Half",
    "Mode",
    "PowerSgd",
    "ShardedOptimizer",
    "Strategy",
    "Wire",
    "master_params",
    "mixed_precision",
]


def __getattr__(name: str) -> object:
    """ShardedOptimizer is a DistributedOptimizer, and that is built on this package."""
    if name != "ShardedOptimizer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("perseus.torch.horovod.sharded"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
