"""PERSEUS_ALLREDUCE_NANCHECK. The kernels find what is not finite; this names the culprit."""

from __future__ import annotations

from collections.abc import Sequence

from perseus.errors import NonFiniteGradientError
from perseus.torch import objects
from perseus.torch.gradients import loose
from perseus.torch.gradients.gradient import Gradient

_MOST_SHOWN = 5


def raise_if_not_finite(label: str, gradients: Sequence[Gradient]) -> None:
    """Reduced gradients are the same on all ranks, so all ranks raise or none does."""
    bad = [
        gradient
        for gradient in gradients
        if not gradient.result_is_finite
        # The user may have mended or dropped it since.
        and gradient.parameter.grad is not None
        and not loose.is_finite(gradient.parameter.grad)
    ]
    if not bad:
        return
    own = [gradient.name for gradient in bad if not gradient.own_is_finite]
    by_rank = [set(names) for names in objects.allgather_object(own, f"{label}.nan check")]
    lines = []
    for gradient in bad[:_MOST_SHOWN]:
        ranks = [str(rank) for rank, names in enumerate(by_rank) if gradient.name in names]
        origin = (
            f"from rank {', rank '.join(ranks)}" if ranks else "only once summed over the ranks"
        )
        lines.append(f"\n  {gradient.name!r}, {origin}")
    if len(bad) > _MOST_SHOWN:
        lines.append(f"\n  and {len(bad) - _MOST_SHOWN} more")
    raise NonFiniteGradientError(
        f"PERSEUS_ALLREDUCE_NANCHECK found NaN or inf in the gradient of:{''.join(lines)}"
    )
