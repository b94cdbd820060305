"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): a matrix M travels as two thin factors.

Starting from the last step's right factor, the ranks sum left = right x M' and make it orthonormal,
then sum right = left x M. The gradient becomes left' x right, and each rank's residual is what that
leaves of its own M. A factor is stored with one vector in each row.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import torch

from perseus import _core, settings
from perseus.torch import cuda
from perseus.torch.algorithms.allreduce import Allreduce
from perseus.torch.algorithms.error_feedback import ErrorFeedback
from perseus.torch.ops import shards
from perseus.torch.reducer.algorithm import Batch, Member
from perseus.torch.reducer.config import Choice
from perseus.torch.reducer.gradient import Gradient
from perseus.torch.reducer.residual import Amount, Residual
from perseus.torch.reducer.step_state import Context

_LEAST_SAVING = 2


def _row_length(member: Member) -> int:
    """Rows follow the outermost dimension in memory."""
    return max((step for n, step in zip(member.shape, member.strides) if n > 1), default=1)


@dataclasses.dataclass
class _Sheet:
    """Matrices of one width, one below the other, that are approximated as one."""

    blocks: dict[int, torch.Tensor]  # by index in the batch
    warm_start: Residual
    start: torch.Tensor
    left: torch.Tensor
    right: torch.Tensor

    def parts(self) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Each block, with its part of the left factor."""
        lefts = self.left.split([len(block) for block in self.blocks.values()], 1)
        return zip(self.blocks, self.blocks.values(), lefts)


class PowerSgd(ErrorFeedback, Allreduce):
    """An allreduce until the start step. Then it is sent only after the vote."""

    field = "power_sgd"
    is_native = False

    def __init__(
        self, context: Context, name: str, members: Sequence[Member], choice: Choice
    ) -> None:
        super().__init__(context, name, members, choice)
        self._settings = context.job.settings
        self._warm_starts: dict[str, Residual] = {}  # this bucket's, of those that the step keeps
        self._sheets: list[_Sheet] = []
        self._factors: list[tuple[Gradient, torch.Tensor]] = []

    @classmethod
    def accepts(cls, context: Context, member: Member, members: Sequence[Member]) -> bool:
        chosen, count, columns = context.job.settings, member.shape.numel(), _row_length(member)
        if not (chosen.power_sgd and member.dtype.is_floating_point and count):
            return False
        return _LEAST_SAVING * chosen.power_sgd_rank * (count // columns + columns) <= count

    @property
    def overlaps(self) -> bool:  # type: ignore[override]
        return self.context.step.updates < self._settings.power_sgd_start

    def start(self, batch: Batch) -> None:
        self._sheets, self._factors = [], []
        if self.overlaps:
            return super().start(batch)
        self.add_up(batch)
        # Folded to another width, a matrix would no longer be near one of low rank.
        stacks: dict[str, dict[int, torch.Tensor]] = collections.defaultdict(dict)
        for index, (member, total) in enumerate(zip(batch.members, self.totals)):
            width = _row_length(member)
            is_batched = self._settings.power_sgd is settings.PowerSgd.BATCHED
            first = (
                self.members[0] if is_batched else member
            )  # of those that it may be stacked with
            key = f"{first.gradient.name}, width {width}"
            stacks[key][index] = total.flat.view(-1, width)
        self._sheets = [self._sheet(key, blocks) for key, blocks in stacks.items()]
        for sheet in self._sheets:
            for _, block, left in sheet.parts():
                torch.mm(sheet.start, block.T, out=left)  # with `out`, autocast keeps out of it
        self._sum(", left factors", [*(sheet.left for sheet in self._sheets), self.marks])

    def _sheet(self, key: str, blocks: dict[int, torch.Tensor]) -> _Sheet:
        first, rank = next(iter(blocks.values())), self._settings.power_sgd_rank
        warm_start = self._warm_starts[key] = self.context.step.warm_starts[key]
        if warm_start.kept is None or len(warm_start.kept.tensor) != rank:
            shape, generator = (rank, first.shape[1]), torch.Generator().manual_seed(0)
            drawn = torch.randn(shape, generator=generator, dtype=first.dtype, device="cpu")
            warm_start.kept = Amount(_orthonormal([drawn])[0].to(first.device), 1.0)
        start = warm_start.kept.tensor.to(first)
        left = first.new_empty(rank, sum(map(len, blocks.values())))
        return _Sheet(blocks, warm_start, start, left, torch.zeros_like(start))

    def _sum(self, suffix: str, parts: list[torch.Tensor]) -> None:
        self.allreduce(parts, parts, suffix)

    def advance(self, batch: Batch) -> bool:
        if self._factors or not self._sheets:
            return False
        lefts, own_rights = [sheet.left for sheet in self._sheets], []
        self._note_factors(batch, lefts)
        for sheet, basis in zip(self._sheets, _orthonormal(lefts)):
            sheet.left = basis
            for _, block, left in sheet.parts():
                sheet.right.addmm_(left, block)
            own_rights.append(sheet.right.clone())
        self._sum(", right factors", [sheet.right for sheet in self._sheets])
        for sheet, own_right in zip(self._sheets, own_rights):
            for _, block, left in sheet.parts():
                block.addmm_(left.T, own_right, alpha=-1)
        return True

    def _note_factors(self, batch: Batch, factors: list[torch.Tensor]) -> None:
        for sheet, factor in zip(self._sheets, factors):
            self._factors += [(batch.members[index].gradient, factor) for index in sheet.blocks]

    def on_wire(self) -> list[tuple[Gradient, torch.Tensor]]:
        return super().on_wire() if self.overlaps else self._factors

    def finalize(self, batch: Batch) -> None:
        assert self.handle
        if not self._sheets:
            return super().finalize(batch)
        rights = [sheet.right for sheet in self._sheets]
        self._note_factors(batch, rights)
        bad_sheets = [self._sheets[index] for index in self.handle.outputs_not_finite()]
        for sheet, start in zip(self._sheets, _orthonormal(rights)):
            for index, _, left in sheet.parts():
                _expand_into(shards.flat(batch.targets[index]), left, sheet.right)
            # A vector of zeros would stay one for ever.
            start = torch.where(start.abs().sum(1, keepdim=True) > 0, start, sheet.start)
            owner = batch.members[next(iter(sheet.blocks))].gradient
            self.context.step.propose(sheet.warm_start, Amount(start, 1.0), owner)
            cuda.note_use(sheet.right)
        self._sheets = []
        self.keep_rest(batch, [index for sheet in bad_sheets for index in sheet.blocks])

    def state_dict(self) -> dict[str, torch.Tensor]:
        starts = {key: each.kept.tensor for key, each in self._warm_starts.items() if each.kept}
        return {**super().state_dict(), **{f"start of {key}": x for key, x in starts.items()}}


def _orthonormal(factors: list[torch.Tensor]) -> list[torch.Tensor]:
    """On the host, where all ranks get the same bits. A GPU is waited for once for them all."""
    joined, counts = torch.cat([x.flatten() for x in factors]), [x.numel() for x in factors]
    exact = joined.to("cpu", torch.float64)
    for part, factor in zip(exact.split(counts), factors):
        _core.orthonormalize(part.data_ptr(), *factor.shape)
    parts = exact.to(joined, non_blocking=True).split(counts)
    # Copies, since a product's rounding may depend on the alignment of its factors.
    return [part.view_as(factor).clone() for part, factor in zip(parts, factors)]


def _expand_into(flat: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """No matrix product: its rounding depends on the processor, and ranks must not differ."""
    shape = left.shape[1], right.shape[1]
    product = flat.view(shape) if flat.dtype is left.dtype else left.new_empty(shape)
    torch.mul(left[0, :, None], right[0], out=product)
    term = left.new_empty(shape if len(left) > 1 else 0)
    for column, row in zip(left[1:], right[1:]):
        product += torch.mul(column[:, None], row, out=term)
    if flat.dtype is not left.dtype:
        flat.copy_(product.view(-1))
