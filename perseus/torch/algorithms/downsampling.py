"""PERSEUS_DOWNSAMPLE_N_ELEMENTS: each update sends the next 1/N of every gradient."""

from __future__ import annotations

from collections.abc import Sequence

from perseus.torch import cuda
from perseus.torch.algorithms.error_feedback import ErrorFeedback
from perseus.torch.ops import shards
from perseus.torch.reducer.algorithm import Batch, Member
from perseus.torch.reducer.gradient import Gradient
from perseus.torch.reducer.step_state import Context

_MOST_TURNS_FOR_SMALL = 4
_SMALL_COUNT = 1024
_MOST_SHARE_OF_SMALL = 1 / 32


class Downsampling(ErrorFeedback):
    field = "downsampling"

    @classmethod
    def accepts(cls, context: Context, member: Member, members: Sequence[Member]) -> bool:
        return context.job.settings.downsampling > 1

    @property
    def turns(self) -> int:
        return self.context.job.settings.downsampling

    def start(self, batch: Batch) -> None:
        self.add_up(batch, self.context.job.settings.momentum)
        turn, turns = self.context.step.updates % self.turns, self.turns
        counts = [source.numel() for source in batch.sources]
        self._slices = [slice(turn * n // turns, (turn + 1) * n // turns) for n in counts]
        self._parts = [t.flat[part].to(self.dtype) for t, part in zip(self.totals, self._slices)]
        self.marks = self.marks.to(self.dtype)
        sent = [*self._parts, self.marks]
        self.allreduce(sent, sent, f", part {turn}", members=batch.members)

    def finalize(self, batch: Batch) -> None:
        assert self.handle
        for target, total, where, part in zip(
            batch.targets, self.totals, self._slices, self._parts
        ):
            shards.flat(target).zero_()[where] = part
            cuda.note_use(part)
            total.flat[where] = 0
        self._parts = []
        self.keep_rest(batch, set(self.handle.outputs_not_finite()) - {len(batch.members)})

    def is_due(self, gradient: Gradient) -> bool:
        """A parameter that is used only now and then could miss a part's turn every time."""
        kept = gradient.residual.kept
        return bool(gradient.parameter.requires_grad and kept and kept.tensor.any())


class Whole(Downsampling):
    """Late gradients of the small layers are what makes training diverge, and they cost few bytes.

    Unlike an allreduce, this also sends what an earlier plan has left waiting.
    """

    turns = 1

    @classmethod
    def accepts(cls, context: Context, member: Member, members: Sequence[Member]) -> bool:
        has_many_turns = context.job.settings.downsampling > _MOST_TURNS_FOR_SMALL
        if not has_many_turns or member.shape.numel() >= _SMALL_COUNT:
            return False
        small = sum(each.nbytes for each in members if each.shape.numel() < _SMALL_COUNT)
        return small <= _MOST_SHARE_OF_SMALL * sum(each.nbytes for each in members)
