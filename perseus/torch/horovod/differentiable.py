"""The blocking collectives, with the gradients that Horovod gives them.

Each takes and returns a sequence of tensors: the members of a group, or one tensor.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from perseus._core import Kind, ReduceOp
from perseus.runtime.communicators import Communicator
from perseus.torch.ops import collectives, handles, rows
from perseus.torch.ops.handles import Handle
from perseus.torch.ops.options import AVERAGE, ReduceOptions

Tensors = Sequence[torch.Tensor]
Linear = Callable[[Tensors], Tensors]
Start = Callable[[torch.Tensor, "str | None", Communicator, bool], Handle]


def is_needed(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.requires_grad and torch.is_grad_enabled()


@dataclasses.dataclass(frozen=True)
class Call:
    comm: Communicator
    name: str | None
    is_group: bool = False

    def unnamed(self) -> Call:
        return Call(self.comm, None, self.is_group)

    def run(self, kind: Kind, start: Start, tensors: Tensors) -> Tensors:
        if not self.is_group:
            return [start(tensors[0], self.name, self.comm, True).result()]

        def start_all(collector: Communicator) -> list[Handle]:
            return [start(tensor, None, collector, False) for tensor in tensors]

        return handles.group(kind, self.name, start_all, self.comm, wait=True).result()  # type: ignore[no-any-return]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Linear, adjoint: Linear, *tensors: torch.Tensor) -> Any:
        ctx.adjoint = adjoint
        return tuple(run(tensors))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        return None, None, *ctx.adjoint(grads)


def _apply(run: Linear, adjoint: Linear, tensors: Tensors) -> Tensors:
    if any(map(is_needed, tensors)):
        return _Collective.apply(run, adjoint, *tensors)  # type: ignore[no-any-return]
    return run(tensors)


def allreduce(tensors: Tensors, call: Call, options: ReduceOptions) -> Tensors:
    def start(tensor: torch.Tensor, name: str | None, comm: Communicator, wait: bool) -> Handle:
        return collectives.allreduce(tensor, name, options, False, wait, comm)

    return _apply(
        lambda inputs: call.run(Kind.ALLREDUCE, start, inputs),
        lambda grads: allreduce(grads, call.unnamed(), options),
        tensors,
    )


def allgather(tensors: Tensors, call: Call, stack: bool) -> Tensors:
    layouts: list[tuple[list[int], torch.Size]] = []

    def run(inputs: Tensors) -> Tensors:
        received = []

        def start(tensor: torch.Tensor, name: str | None, comm: Communicator, wait: bool) -> Handle:
            handle, each = rows.allgather(tensor, name, comm, stack, wait)
            received.append(each)
            return handle

        outputs = call.run(Kind.ALLGATHER, start, inputs)
        layouts.extend((each.rows, each.source.shape) for each in received)
        return outputs

    def adjoint(grads: Tensors) -> Tensors:
        means = allreduce(grads, call.unnamed(), AVERAGE)
        return [
            mean.split(counts)[call.comm.index].reshape(shape)
            for mean, (counts, shape) in zip(means, layouts)
        ]

    return _apply(run, adjoint, tensors)


def reducescatter(tensors: Tensors, call: Call, options: ReduceOptions) -> Tensors:
    def start(tensor: torch.Tensor, name: str | None, comm: Communicator, wait: bool) -> Handle:
        return rows.reducescatter(tensor, name, options, comm, wait)

    def adjoint(grads: Tensors) -> Tensors:
        if options.op != ReduceOp.SUM:
            raise NotImplementedError("reducescatter has a gradient only with Average or Sum")
        factor = options.prescale * options.postscale * (1 if options.average else call.comm.size)
        return allgather([grad * factor for grad in grads], call.unnamed(), stack=False)

    return _apply(lambda inputs: call.run(Kind.REDUCESCATTER, start, inputs), adjoint, tensors)


def broadcast(tensors: Tensors, call: Call, root: int) -> Tensors:
    def start(tensor: torch.Tensor, name: str | None, comm: Communicator, wait: bool) -> Handle:
        return collectives.broadcast(tensor, root, name, False, wait, comm)

    def adjoint(grads: Tensors) -> Tensors:
        [mean] = allreduce(grads, call.unnamed(), AVERAGE)
        return [mean if call.comm.ranks[call.comm.index] == root else torch.zeros_like(mean)]

    return _apply(lambda inputs: call.run(Kind.BROADCAST, start, inputs), adjoint, tensors)


def alltoall(tensors: Tensors, call: Call, splits: Any) -> Tensors:
    """Returns the rows that came, and how many from each rank."""
    counts: list[int] = []
    length = 0

    def run(inputs: Tensors) -> Tensors:
        nonlocal length
        output, received = rows.alltoall(inputs[0], splits, call.name, call.comm, True).result()
        counts.extend(received.tolist())
        length = len(inputs[0])
        return output, received

    def adjoint(grads: Tensors) -> Tensors:
        back = alltoall(grads[:1], call.unnamed(), counts)[0]
        unsent = length - len(back)
        return [torch.cat([back, back.new_zeros(unsent, *back.shape[1:])]) if unsent else back]

    return _apply(run, adjoint, tensors)
