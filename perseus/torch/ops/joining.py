"""A rank that has run out of work waits for the others, and stands in for itself meanwhile."""

from __future__ import annotations

import math
from typing import Any

import torch

from perseus._core import DType, ReduceOp
from perseus.runtime import current
from perseus.torch import cuda
from perseus.torch.ops import collectives, tensors
from perseus.torch.ops.options import MAXIMUM


def _neutral_value(dtype: torch.dtype, op: ReduceOp) -> float:
    if op in (ReduceOp.SUM, ReduceOp.PRODUCT):
        return int(op == ReduceOp.PRODUCT)
    least, most = (
        (-math.inf, math.inf)
        if dtype.is_floating_point
        else (0, 1)
        if dtype is torch.bool
        else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    return most if op == ReduceOp.MIN else least


def join(gpu: int | None) -> int:
    """Returns the last rank to join. `gpu` is where to stand in, if the rank has used none yet."""
    job = current.job()
    fallback = cuda.chosen_device(job.placement.local_rank) if gpu is None else gpu

    def make_filler(type: DType, op: ReduceOp, count: int, on_gpu: bool) -> tuple[int, Any, Any]:
        dtype = getattr(torch, type.name)
        value = _neutral_value(dtype, op)
        if not on_gpu:
            filler = torch.full((count,), value, dtype=dtype, device="cpu")
            return filler.data_ptr(), None, filler
        claimed = job.engine.first_gpu()
        device = fallback if claimed is None else claimed
        # Any thread may call this, and the core waits on only one stream for an operation.
        with cuda.default_stream(device):
            filler = torch.full((count,), value, dtype=dtype, device=cuda.as_device(device))
            return filler.data_ptr(), tensors.place_of(filler), filler

    last = job.engine.join(make_filler)
    missed = torch.tensor([job.comms.arranged_without_some], device="cpu")
    collectives.allreduce(missed, "after join", MAXIMUM, in_place=True, wait=True)
    job.comms.arranged_without_some = False
    job.comms.epoch += bool(missed)
    job.comms.joins += 1
    return last
