"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019): a matrix M travels as two thin factors.

Starting from the last step's right factor, the ranks sum left = right x M' and make it orthonormal,
then sum right = left x M. The gradient becomes left' x right, and each rank carries over what that
leaves of its own M. A factor is stored with one vector in each row.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence

import torch

from perseus import _core
from perseus.settings import PowerSgd
from perseus.torch import cuda
from perseus.torch.gradients.bucket import Member, Origin
from perseus.torch.gradients.carry import Amount, Carry
from perseus.torch.gradients.gradient import Choice, Gradient
from perseus.torch.gradients.lossy import LossyBucket, flat_view

_LEAST_SAVING = 2


def _row_length(member: Member) -> int:
    """Rows follow the outermost dimension in memory."""
    return max((step for n, step in zip(member.shape, member.strides) if n > 1), default=1)


def is_worthwhile(member: Member, rank: int) -> bool:
    count, columns = member.shape.numel(), _row_length(member)
    is_real = member.dtype.is_floating_point
    return is_real and count > 0 and _LEAST_SAVING * rank * (count // columns + columns) <= count


@dataclasses.dataclass
class _Sheet:
    """Matrices of one width, one below the other, that are approximated as one."""

    blocks: dict[int, torch.Tensor]  # by index among the members that are sent
    warm_start: Carry
    start: torch.Tensor
    left: torch.Tensor
    right: torch.Tensor

    def parts(self) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Each block, with its part of the left factor."""
        lefts = self.left.split([len(block) for block in self.blocks.values()], 1)
        return zip(self.blocks, self.blocks.values(), lefts)


class PowerSgdBucket(LossyBucket):
    """An ordinary bucket until the start step. Then it is sent only when the round closes."""

    def __init__(
        self, origin: Origin, name: str, members: Sequence[Member], choice: Choice
    ) -> None:
        super().__init__(origin, name, members, choice)
        settings = origin.job.settings
        self._rank, self._first_step = settings.power_sgd_rank, settings.power_sgd_start
        self._is_batched = settings.power_sgd is PowerSgd.BATCHED
        self._warm_starts: dict[Gradient | int, Carry] = {}
        self._sheets: list[_Sheet] = []
        self._awaits_left = False
        self._factors: list[tuple[Gradient, torch.Tensor]] = []

    @property
    def _has_started(self) -> bool:
        return self._course.progress.updates >= self._first_step

    def send_if_all_fit(self, streams: Collection[int]) -> None:
        if not self._has_started:
            super().send_if_all_fit(streams)

    def send(self, members: Sequence[Member]) -> None:
        if not self._has_started:
            return super().send(members)
        self._add_up(members, 1.0)
        # Folded to another width, a matrix would no longer be near one of low rank.
        stacks: dict[Gradient | int, dict[int, torch.Tensor]] = {}
        for index, (member, total) in enumerate(zip(members, self._totals)):
            width = _row_length(member)
            stack = stacks.setdefault(width if self._is_batched else member.gradient, {})
            stack[index] = total.flat.view(-1, width)
        self._sheets = [self._sheet(key, blocks) for key, blocks in stacks.items()]
        for sheet in self._sheets:
            for _, block, left in sheet.parts():
                torch.mm(sheet.start, block.T, out=left)  # with `out`, autocast keeps out of it
        self._marks = self._own_marks.clone()
        self._awaits_left = True
        self._sum(", left factors", [*(sheet.left for sheet in self._sheets), self._marks])

    def _sheet(self, key: Gradient | int, blocks: dict[int, torch.Tensor]) -> _Sheet:
        first = next(iter(blocks.values()))
        warm_start = self._warm_starts.setdefault(key, Carry())
        if warm_start.kept is None:
            shape, generator = (self._rank, first.shape[1]), torch.Generator().manual_seed(0)
            drawn = torch.randn(shape, generator=generator, dtype=first.dtype, device="cpu")
            warm_start.kept = Amount(_orthonormal(drawn).to(first.device), 1.0)
        start = warm_start.kept.tensor
        left = first.new_empty(self._rank, sum(map(len, blocks.values())))
        return _Sheet(blocks, warm_start, start, left, torch.zeros_like(start))

    def _sum(self, suffix: str, parts: list[torch.Tensor]) -> None:
        # All ranks have voted, so this is never withdrawn.
        options = dataclasses.replace(self.options, is_gradient=False)
        self._start(options.for_type(self._wide), suffix, parts)

    def goes_on(self) -> bool:
        if not self._awaits_left:
            return False
        self._awaits_left = False
        self._factors = self._by_gradient([sheet.left for sheet in self._sheets])
        own_rights = []
        for sheet in self._sheets:
            sheet.left = _orthonormal(sheet.left)
            for _, block, left in sheet.parts():
                sheet.right.addmm_(left, block)
            own_rights.append(sheet.right.clone())
        self._sum(", right factors", [sheet.right for sheet in self._sheets])
        for sheet, own_right in zip(self._sheets, own_rights):
            for _, block, left in sheet.parts():
                block.addmm_(left.T, own_right, alpha=-1)
        return True

    def _by_gradient(self, factors: list[torch.Tensor]) -> list[tuple[Gradient, torch.Tensor]]:
        pairs = zip(self._sheets, factors)
        return [(self._sent[i].gradient, factor) for sheet, factor in pairs for i in sheet.blocks]

    def results(self) -> list[tuple[Gradient, torch.Tensor]]:
        return self._factors if self._has_started else super().results()

    def _store_results(self) -> tuple[set[int], set[int]]:
        assert self.handle is not None
        if not self._sheets:
            return super()._store_results()
        self._factors += self._by_gradient([sheet.right for sheet in self._sheets])
        bad_sheets = [self._sheets[index] for index in self.handle.outputs_not_finite()]
        for sheet in self._sheets:
            for index, _, left in sheet.parts():
                if (grad := self._grads[index]) is not None:
                    _expand_into(grad, self._sent[index], left, sheet.right)
            # A vector of zeros would stay one for ever.
            start = _orthonormal(sheet.right)
            start = torch.where(start.abs().sum(1, keepdim=True) > 0, start, sheet.start)
            self._course.propose(sheet.warm_start, Amount(start, 1.0))
            cuda.note_use(sheet.right)
        return self._carry_over([index for sheet in bad_sheets for index in sheet.blocks])

    def _release(self) -> None:
        super()._release()
        self._sheets = []


def _orthonormal(vectors: torch.Tensor) -> torch.Tensor:
    exact = vectors.to("cpu", torch.float64, copy=True)
    _core.orthonormalize(exact.data_ptr(), *exact.shape)
    return exact.to(vectors)


def _expand_into(
    grad: torch.Tensor, member: Member, left: torch.Tensor, right: torch.Tensor
) -> None:
    """No matrix product: its rounding depends on the processor, and ranks must not differ."""
    shape = left.shape[1], right.shape[1]
    flat = flat_view(grad, member)
    if flat is not None and flat.dtype is not left.dtype:
        flat = None
    product = left.new_empty(shape) if flat is None else flat.view(shape)
    torch.mul(left[0, :, None], right[0], out=product)
    term = left.new_empty(shape if len(left) > 1 else 0)
    for column, row in zip(left[1:], right[1:]):
        product += torch.mul(column[:, None], row, out=term)
    if flat is None:
        grad.detach().copy_(product.as_strided(member.shape, member.strides))
