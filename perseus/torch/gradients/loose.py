"""Gradients that cannot go in a bucket: sparse ones, and those with the user's own compressor."""

from __future__ import annotations

from collections.abc import Callable

import torch

from perseus._core import ReduceOp
from perseus.job.communicators import Communicator
from perseus.torch.gradients.gradient import Gradient, Method
from perseus.torch.ops import collectives, rows

Finish = Callable[[], torch.Tensor]


def send(
    gradient: Gradient, name: str, sparse: bool, method: Method, comm: Communicator, check: bool
) -> Callable[[], None]:
    """Starts the reduction, and returns what waits for it and stores the result."""
    parameter = gradient.parameter
    own = parameter.grad
    gradient.own_is_finite = not check or own is None or is_finite(own)
    gradient.fresh = False
    if sparse and not method.sparse_as_dense:
        finish = _send_sparse(parameter, name, method, comm)
    else:
        finish = _send_dense(parameter, name, method, comm)

    def store() -> None:
        result = finish()
        if sparse:
            parameter.grad = result if result.is_sparse else result.to_sparse(1)
        elif own is None or own.is_sparse:
            parameter.grad = torch.empty_like(parameter).copy_(result)
        else:
            own.detach().copy_(result)
        gradient.reduced = parameter.grad
        gradient.result_is_finite = not check or is_finite(result)
        gradient.tell_twins()

    return store


def is_finite(grad: torch.Tensor) -> bool:
    return bool((grad._values() if grad.is_sparse else grad).isfinite().all())


def _send_dense(parameter: torch.Tensor, name: str, method: Method, comm: Communicator) -> Finish:
    grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.detach()
    grad, compressor = grad.to_dense(), method.compressor
    if compressor is None:
        return collectives.allreduce(
            grad, name, method.plain_options(), in_place=True, comm=comm
        ).result
    compressed, context = compressor.compress(grad)
    handle = collectives.allreduce(
        compressed, name, method.plain_options(), in_place=True, comm=comm
    )
    return lambda: compressor.decompress(handle.result(), context)


def _send_sparse(parameter: torch.Tensor, name: str, method: Method, comm: Communicator) -> Finish:
    """Gathers every rank's rows. Coalescing then adds up those that several ranks have."""
    if method.op != ReduceOp.SUM:
        raise ValueError(f"the sparse gradient of {name!r} can only be summed or averaged")
    if parameter.grad is None:
        indices = parameter.new_empty((1, 0), dtype=torch.int64)
        values = parameter.new_empty((0, *parameter.shape[1:]))
        grad = torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=True)
    else:
        grad = parameter.grad.detach()
        grad = (grad if grad.sparse_dim() == 1 else grad.to_dense().to_sparse(1)).coalesce()
    finish = rows.sparse_sum(grad, name, method.average, comm)
    return lambda: finish().coalesce()
