"""The short way for a blocking allreduce of a contiguous host tensor, with no option but its op."""

from __future__ import annotations

import torch

from perseus import _core
from perseus.torch import cuda
from perseus.torch.horovod.reduce_ops import Average, Max, Min, Product, Sum, in_core
from perseus.torch.ops.options import ReduceOptions

_OPS = {op: ReduceOptions(*in_core(op)) for op in (None, Sum, Average, Max, Min, Product)}
_DTYPES = (
    torch.float32, torch.int64, torch.float64, torch.bfloat16, torch.float16, torch.int32,
    torch.uint8, torch.bool,
)  # fmt: skip

# It returns the result, or None if it has done nothing because the call is not of that kind.
allreduce = _core.plain_allreduce(
    torch, cuda, [(op, x, each.for_type(x).core) for x in _DTYPES for op, each in _OPS.items()]
)
