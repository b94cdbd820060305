"""What the collectives make of the arguments that they share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from perseus._core import Kind
from perseus.runtime import current
from perseus.runtime.communicators import Communicator
from perseus.torch.horovod import reduce_ops
from perseus.torch.horovod.compression import Compression
from perseus.torch.horovod.differentiable import Call, Tensors
from perseus.torch.horovod.process_sets import comm_of
from perseus.torch.ops import handles
from perseus.torch.ops.options import ReduceOptions


def reduction(
    kind: Kind,
    name: str | None,
    average: Any,
    op: int | None,
    prescale: float,
    postscale: float,
    process_set: Any,
    compression: Any = None,
) -> tuple[ReduceOptions, Communicator]:
    """Only for the public functions to call, so that a warning points at their caller."""
    comm = comm_of(process_set, kind, name)
    try:
        if average is not None:
            op = reduce_ops.from_average(average, op, stacklevel=3)
        fp16 = compression is Compression.fp16 and kind is Kind.ALLREDUCE
        return reduce_ops.options_for(op, prescale, postscale, fp16, comm), comm
    except handles.BAD_ARGUMENT as error:
        handles.refuse(kind, name, error, comm)
        raise


def compressed(
    reduce: Callable[[Tensors, Call, ReduceOptions], Tensors],
    kind: Kind,
    tensors: Tensors,
    call: Call,
    options: ReduceOptions,
    compression: Any,
) -> list[torch.Tensor]:
    """Applies the compression around `reduce`, unless the options has the core do it."""
    if compression is Compression.none or options.compresses:
        return list(reduce(tensors, call, options))
    with handles.refusing(kind, call.name, call.comm):
        pairs = [compression.compress(tensor) for tensor in tensors]
    results = reduce([tensor for tensor, _ in pairs], call, options)
    return [compression.decompress(each, context) for each, (_, context) in zip(results, pairs)]


def stacks(stack: bool | None) -> bool:
    return not current.job().settings.allgather_concatenates if stack is None else bool(stack)
