"""Horovod's reduction operations, with its numbers."""

from __future__ import annotations

import functools
import warnings
from typing import Any

from perseus._core import Compress, ReduceOp
from perseus.runtime.communicators import Communicator
from perseus.torch.ops import adasum
from perseus.torch.ops.options import ReduceOptions

Average = 0
Sum = 1
Adasum = 2
Min = 3
Max = 4
Product = 5

_IN_CORE = {
    Average: (ReduceOp.SUM, True),
    Sum: (ReduceOp.SUM, False),
    Adasum: (ReduceOp.SUM, False),
    Min: (ReduceOp.MIN, False),
    Max: (ReduceOp.MAX, False),
    Product: (ReduceOp.PRODUCT, False),
}


def from_average(average: Any, op: int | None, stacklevel: int) -> int:
    if op is not None:
        raise ValueError("op replaces average; give only one of them")
    warnings.warn("average= is deprecated; use op=", DeprecationWarning, stacklevel=stacklevel + 1)
    return Average if average else Sum


def handle_average_backwards_compatibility(op: int | None, average: Any) -> int:
    """The op that the two arguments come to."""
    if average is not None:
        return from_average(average, op, stacklevel=2)
    return Average if op is None else op


def in_core(op: int | None) -> tuple[ReduceOp, bool]:
    """The core's operation, and whether to divide by the number of ranks."""
    try:
        return _IN_CORE[Average if op is None else op]
    except KeyError:
        raise ValueError(
            f"op is {op!r}; it must be Average, Sum, Adasum, Min, Max or Product"
        ) from None


def options_for(
    op: int | None, prescale: float, postscale: float, fp16: bool, comm: Communicator
) -> ReduceOptions:
    if op == Adasum:
        return adasum.options(float(prescale), float(postscale), comm)
    return _options(op, float(prescale), float(postscale), fp16)


@functools.lru_cache(maxsize=256)
def _options(op: int | None, prescale: float, postscale: float, fp16: bool) -> ReduceOptions:
    compress = Compress.EVERYWHERE if fp16 else Compress.NOWHERE
    return ReduceOptions(*in_core(op), prescale, postscale, compress)
