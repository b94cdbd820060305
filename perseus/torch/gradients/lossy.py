"""A bucket that sends part of its gradients, and carries the rest over to the next step."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import torch

from perseus.torch import cuda
from perseus.torch.gradients.bucket import Bucket, Member, Origin
from perseus.torch.gradients.carry import Amount, add_into, finite_marks, wide_type
from perseus.torch.gradients.gradient import Choice
from perseus.torch.ops import tensors
from perseus.torch.ops.options import Reduction


class LossyBucket(Bucket):
    """Neither gradients nor carries change before `land`, since a send may be withdrawn."""

    def __init__(
        self, origin: Origin, name: str, members: Sequence[Member], choice: Choice
    ) -> None:
        super().__init__(origin, name, members, choice)
        self._course = origin.course
        self._wide = wide_type(self.dtype)
        self._totals: list[Amount] = []  # of each member that is sent: gradient plus rest
        # What is not finite must reach all ranks now, even if it is in the part that waits.
        self._own_marks = self._marks = torch.empty(0, device="cpu")

    def _add_up(self, members: Sequence[Member], momentum: float) -> None:
        scale = self._course.loss_scale
        self._totals = []
        grads = [self._grad_of(member) for member in members]
        for member, grad in zip(members, grads):
            rest, count = member.gradient.rest, member.shape.numel()
            memory = rest.memory_for(count, self._wide, self._device)
            total = memory.as_strided(member.shape, member.strides)
            if grad is None:
                memory.zero_()
            else:
                old = rest.proposed or rest.kept
                decay = 1.0 if rest.proposed else momentum
                add_into(total, grad.detach(), old, decay * old.factor_to(scale) if old else 0.0)
            self._totals.append(Amount(total, scale, memory))
        self._own_marks = finite_marks([total.tensor for total in self._totals])
        self._note_sent(members, grads)

    def _start(self, reduction: Reduction, suffix: str, parts: list[torch.Tensor]) -> None:
        addresses = list(map(tensors.address_of, parts))
        counts = [part.numel() * reduction.parts for part in parts]
        self._submit(reduction, self._name + suffix, addresses, counts, parts)

    def _carry_over(self, overflowed: Collection[int]) -> tuple[set[int], set[int]]:
        """Proposes what is left in the totals. Returns as `_store_results` does."""
        bad_in, bad_out = (
            {index for index, is_nan in enumerate(marks.isnan().tolist()) if is_nan}
            for marks in (self._own_marks, self._marks)
        )
        bad_out.update(overflowed)
        for index, (member, grad) in enumerate(zip(self._sent, self._grads)):
            if grad is not None:
                is_bad = index in bad_out
                self._course.propose(member.gradient.rest, None if is_bad else self._totals[index])
                cuda.note_use(self._totals[index].tensor)
                if is_bad:
                    grad.detach().fill_(math.nan)
        return bad_in, bad_out

    def _release(self) -> None:
        super()._release()
        self._totals = []


def flat_view(grad: torch.Tensor, member: Member) -> torch.Tensor | None:
    """The gradient in the order that all ranks share, if that is how it lies in memory."""
    if grad.stride() != member.strides or grad.is_conj():
        return None
    return grad.detach().as_strided((grad.numel(),), (1,))
