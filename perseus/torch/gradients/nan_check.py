"""PERSEUS_ALLREDUCE_NANCHECK. The kernels find what is not finite; this names the culprit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from perseus.errors import NonFiniteGradientError
from perseus.job.communicators import Communicator
from perseus.torch.gradients import loose
from perseus.torch.gradients.gradient import Gradient
from perseus.torch.ops import objects

_MOST_SHOWN = 5


def raise_if_not_finite(label: str, gradients: Sequence[Gradient], comm: Communicator) -> None:
    """Reduced gradients are the same on all ranks, so all ranks raise or none does."""
    bad = [
        gradient
        for gradient in gradients
        if not gradient.result_is_finite
        # The user may have mended or dropped it since.
        and gradient.parameter.grad is not None
        and not loose.is_finite(gradient.parameter.grad)
    ]
    if bad:
        own = [gradient.name for gradient in bad if not gradient.own_is_finite]
        raise_naming([gradient.name for gradient in bad], gather_culprits(label, own, comm))


def raise_if_any_own_is_not_finite(
    label: str, gradients: Sequence[Gradient], comm: Communicator
) -> None:
    """For gradients that are not reduced."""
    grads = ((gradient.name, gradient.parameter.grad) for gradient in gradients)
    own = [name for name, grad in grads if grad is not None and not loose.is_finite(grad)]
    by_rank = gather_culprits(label, own, comm)
    if bad := sorted(set().union(*by_rank.values())):
        raise_naming(bad, by_rank)


def gather_culprits(label: str, own: list[str], comm: Communicator) -> dict[int, set[str]]:
    return objects.allgather_object(set(own), f"{label}.nan check", comm, skips_joined=True)


def raise_naming(bad: Sequence[str], by_rank: Mapping[int, set[str]]) -> None:
    lines = []
    for name in bad[:_MOST_SHOWN]:
        ranks = [str(rank) for rank, names in by_rank.items() if name in names]
        origin = (
            f"from rank {', rank '.join(ranks)}" if ranks else "only once summed over the ranks"
        )
        lines.append(f"\n  {name!r}, {origin}")
    if len(bad) > _MOST_SHOWN:
        lines.append(f"\n  and {len(bad) - _MOST_SHOWN} more")
    raise NonFiniteGradientError(
        f"PERSEUS_ALLREDUCE_NANCHECK found NaN or inf in the gradient of:{''.join(lines)}"
    )
