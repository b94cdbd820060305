"""The base of the algorithms that send part of a gradient, and add the rest to the next one."""

from __future__ import annotations

import math
from collections.abc import Collection

import torch

from perseus._core import ReduceOp
from perseus.settings import Settings, variable_of
from perseus.torch import cuda
from perseus.torch.reducer.algorithm import Batch, BucketAlgorithm
from perseus.torch.reducer.config import ReducerConfig
from perseus.torch.reducer.gradient import OWN
from perseus.torch.reducer.residual import Amount, add_into, finite_marks, wide_type


class ErrorFeedback(BucketAlgorithm):
    """`start` calls `add_up` and takes what it sends from `totals`. `finalize` calls `keep_rest`.

    What is not finite must reach all ranks now, even if it is in the part that waits. So `marks`
    is summed with whatever is sent.
    """

    field: str  # of the setting that turns it on
    totals: list[Amount]  # of each member that is sent: its gradient plus its residual
    marks: torch.Tensor

    @classmethod
    def conflict(cls, settings: Settings, config: ReducerConfig) -> str | None:
        refusal = f"{variable_of(cls.field)} cannot go with"
        if settings.is_on(cls.field) and config.compressor:
            return f"{refusal} a compressor of your own, which gets each gradient whole"
        if settings.is_on(cls.field) and config.op != ReduceOp.SUM:
            return f"{refusal} op={config.op.name.title()}: only parts of a sum can be sent later"
        return None

    def add_up(self, batch: Batch, decay: float = 1.0) -> None:
        scale, self.totals = self.context.step.loss_scale, []
        for member, source in zip(batch.members, batch.sources):
            residual = member.gradient.residual
            memory = residual.memory_for(source.numel(), wide_type(source.dtype), source.device)
            total = memory.as_strided(member.shape, member.strides)
            # A source that is built on a result goes with what that result has left.
            is_first = member.gradient.status is OWN or not residual.proposed
            old, factor = (residual.kept, decay) if is_first else (residual.proposed, 1.0)
            add_into(total, source.detach(), old, factor * old.factor_to(scale) if old else 0.0)
            self.totals.append(Amount(total, scale, memory))
        self._own_marks = finite_marks([total.tensor for total in self.totals])
        self.marks = self._own_marks.clone()

    def keep_rest(self, batch: Batch, overflowed: Collection[int]) -> None:
        bad_sources, bad_targets = (
            {index for index, is_nan in enumerate(row) if is_nan}
            for row in torch.stack([self._own_marks.isnan(), self.marks.isnan()]).tolist()
        )
        batch.bad_sources, batch.bad_targets = bad_sources, sorted({*bad_targets, *overflowed})
        for index, (member, total) in enumerate(zip(batch.members, self.totals)):
            is_bad, gradient = index in batch.bad_targets, member.gradient
            self.context.step.propose(gradient.residual, None if is_bad else total, gradient)
            cuda.note_use(total.tensor)
            if is_bad:
                batch.targets[index].detach().fill_(math.nan)
        self.totals = []

    def state_dict(self) -> dict[str, torch.Tensor]:
        gradients = (member.gradient for member in self.members)
        return {each.name: each.residual.kept.tensor for each in gradients if each.residual.kept}
