"""PERSEUS_ACCUMULATE_N_STEPS: all steps but the last of a window only hold their gradients.

The last one sends the mean of the window. So whatever the program does to its gradients after
backward, such as clipping, it does to that mean, as with one large batch.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from perseus.settings import Settings
from perseus.torch.ops import collectives
from perseus.torch.ops.options import MAXIMUM
from perseus.torch.reducer.config import ReducerConfig
from perseus.torch.reducer.gradient import REOPENED, Gradient, elements
from perseus.torch.reducer.policy import Grads, SyncPolicy
from perseus.torch.reducer.residual import Amount, add_into, finite_marks, wide_type


class Accumulation(SyncPolicy):
    name = "accumulation"

    @classmethod
    def accepts(cls, settings: Settings, config: ReducerConfig) -> bool:
        return settings.accumulated_steps > 1

    @property
    def window(self) -> int:  # type: ignore[override]
        return self.context.job.settings.accumulated_steps

    def hold(self, gradients: Sequence[Gradient]) -> tuple[set[int], set[int]]:
        context = self.context
        sums = {i: self._add_held(g, g.grad) for i, g in enumerate(gradients) if g.is_dirty}
        own: set[int] = set()
        for device in {amount.tensor.device for amount in sums.values()}:
            indices = [i for i, amount in sums.items() if amount.tensor.device == device]
            marks = finite_marks([elements(sums[i].tensor) for i in indices])
            own.update(i for i, is_nan in zip(indices, marks.isnan().tolist()) if is_nan)
        flags = torch.tensor([i in own for i in range(len(gradients))], device="cpu")
        collectives.allreduce(flags, f"{context.label}.held", MAXIMUM, True, True, context.comm)
        bad = {i for i, is_bad in enumerate(flags.tolist()) if is_bad}
        for i in sums.keys() | bad:
            context.step.propose(gradients[i].held, None if i in bad else sums[i], gradients[i])
        return own, bad

    def _add_held(self, gradient: Gradient, grad: torch.Tensor | None) -> Amount:
        """In a wide type, since 16 bits may hold the mean and not the sum."""
        assert grad is not None
        scale, held, dtype = self.context.step.loss_scale, gradient.held.kept, wide_type(grad.dtype)
        grad, factor = grad.detach(), held.factor_to(scale) if held else 0.0
        if grad.is_sparse or (held and held.tensor.is_sparse):
            total = grad.to(dtype, copy=True)
            if held:
                old = held.tensor * factor
                total = old + total if total.is_sparse else total + old
            return Amount(total.coalesce() if total.is_sparse else total, scale)
        memory = gradient.held.memory_for(grad.numel(), dtype, grad.device)
        add_into(memory.view(grad.shape), grad, held, factor)
        return Amount(memory.view(grad.shape), scale, memory)

    def prepare(self, gradients: Sequence[Gradient], grads: Grads) -> Grads:
        return list(map(self._mean, gradients, grads))

    def _mean(self, gradient: Gradient, grad: torch.Tensor | None) -> torch.Tensor | None:
        if grad is None:
            return None
        if gradient.status is REOPENED:  # then what is held is in it
            return grad.detach() / self.window
        total = self._add_held(gradient, grad)
        gradient.held.recycle(total)
        return (total.tensor / self.window).to(grad.dtype)
