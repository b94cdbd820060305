"""For large batches and large models: sharded state, LAMB, O2 precision, and settings in code."""

import importlib
from typing import TYPE_CHECKING

from perseus.settings import Half, Mode, PowerSgd, Wire
from perseus.strategy import Strategy
from perseus.torch.optim.lamb import LAMB
from perseus.torch.optim.o2 import master_params, mixed_precision

if TYPE_CHECKING:
    from perseus.torch.horovod.sharded import ShardedOptimizer
    from perseus.torch.wire_state import load_wire_state_dict, synchronize_weights, wire_state_dict

__all__ = [
    "LAMB",
    "Half",
    "Mode",
    "PowerSgd",
    "ShardedOptimizer",
    "Strategy",
    "Wire",
    "load_wire_state_dict",
    "master_params",
    "mixed_precision",
    "synchronize_weights",
    "wire_state_dict",
]

# These are built on the front ends, and those on this package.
_LAZY = {
    "ShardedOptimizer": "perseus.torch.horovod.sharded",
    **dict.fromkeys(
        ("load_wire_state_dict", "synchronize_weights", "wire_state_dict"),
        "perseus.torch.wire_state",
    ),
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
