"""PERSEUS_ALLREDUCE_NANCHECK. The kernels find what is not finite; this names the culprit."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import torch

from perseus.errors import NonFiniteGradientError
from perseus.torch.ops import objects
from perseus.torch.reducer.gradient import Gradient, is_finite
from perseus.torch.reducer.policy import SyncPolicy
from perseus.torch.reducer.step_state import Context

_MOST_SHOWN = 5


def find_culprits(context: Context, own: Collection[str]) -> dict[str, set[int]]:
    """All ranks call this, with the names of their gradients that were not finite."""
    name = f"{context.label}.nan check"
    culprits: dict[str, set[int]] = {}
    for rank, names in objects.allgather_object(own, name, context.comm, True).items():
        for each in names:
            culprits.setdefault(each, set()).add(context.job.rendezvous.shown(rank))
    return culprits


def spoiled_like(gradient: Gradient) -> torch.Tensor:
    parameter, grad = gradient.parameter.detach(), gradient.grad
    if grad is None or not grad.is_sparse:
        return torch.full_like(parameter if grad is None else grad, math.nan)
    row = parameter.new_full((1, *parameter.shape[1:]), math.nan)
    first = parameter.new_zeros((1, 1), dtype=torch.int64)
    return torch.sparse_coo_tensor(first, row, parameter.shape, check_invariants=True)


def check(policy: SyncPolicy, gradients: Sequence[Gradient], is_skipped: bool) -> None:
    """Before an update. All ranks raise, or none does."""
    gradients = () if is_skipped else gradients
    if not policy.reduces_gradients:
        own = [each.name for each in gradients if not is_finite(each.grad)]
        return raise_if_any(find_culprits(policy.context, own))
    # The program may have mended or dropped a gradient since.
    bad = [each for each in gradients if each.culprits is not None and not is_finite(each.grad)]
    raise_if_any({each.name: each.culprits or set() for each in bad})


def raise_if_any(culprits: Mapping[str, set[int]]) -> None:
    lines = []
    for name, ranks in list(culprits.items())[:_MOST_SHOWN]:
        origin = f"from rank {', rank '.join(map(str, sorted(ranks)))}"
        lines.append(f"\n  {name!r}, {origin if ranks else 'only once summed over the ranks'}")
    if len(culprits) > _MOST_SHOWN:
        lines.append(f"\n  and {len(culprits) - _MOST_SHOWN} more")
    if lines:
        raise NonFiniteGradientError(
            f"PERSEUS_ALLREDUCE_NANCHECK found NaN or inf in the gradient of:{''.join(lines)}"
        )
