"""Horovod's reduction operations, with its numbers."""

from __future__ import annotations

import warnings
from typing import Any

from perseus._core import ReduceOp

Average = 0
Sum = 1
Min = 3
Max = 4
Product = 5

_IN_CORE = {
    Average: (ReduceOp.SUM, True),
    Sum: (ReduceOp.SUM, False),
    Min: (ReduceOp.MIN, False),
    Max: (ReduceOp.MAX, False),
    Product: (ReduceOp.PRODUCT, False),
}


def from_average(average: Any, op: int | None) -> int:
    if op is not None:
        raise ValueError("op replaces average; give only one of them")
    warnings.warn("average= is deprecated; use op=", DeprecationWarning, stacklevel=4)
    return Average if average else Sum


def in_core(op: int | None) -> tuple[ReduceOp, bool]:
    """The core's operation, and whether to divide by the number of ranks."""
    try:
        return _IN_CORE[Average if op is None else op]
    except KeyError:
        raise ValueError(f"op is {op!r}; it must be Average, Sum, Min, Max or Product") from None
