"""The allreduce of a DDP model's own group, where Perseus has no faster one."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist

from perseus.torch.reducer import algorithm
from perseus.torch.reducer.algorithm import Batch, BucketAlgorithm, Member
from perseus.torch.reducer.step_state import Context


class GroupAllreduce(BucketAlgorithm):
    """It works in place, on the members' places in DDP's buckets."""

    @classmethod
    def accepts(cls, context: Context, member: Member, members: Sequence[Member]) -> bool:
        return context.torch_group is not None

    def start(self, batch: Batch) -> None:
        assert self.context.torch_group
        self._were_finite = _are_finite(batch.sources) if self.options.check_finite else None
        self._works = []
        for run in algorithm.runs_of(batch.members, batch.targets):
            first, count = batch.targets[run.start], sum(x.numel() for x in batch.targets[run])
            flat = first.as_strided((count,), (1,)).div_(self.context.comm.size)
            flat = torch.view_as_real(flat) if flat.is_complex() else flat
            work = dist.all_reduce(flat, group=self.context.torch_group(), async_op=True)
            self._works.append(work)

    def finalize(self, batch: Batch) -> None:
        while self._works:
            self._works.pop().wait()
        if self._were_finite is not None:
            own, summed = torch.stack([self._were_finite, _are_finite(batch.targets)]).tolist()
            batch.bad_sources = [index for index, is_good in enumerate(own) if not is_good]
            batch.bad_targets = [index for index, is_good in enumerate(summed) if not is_good]


def _are_finite(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([each.isfinite().all() for each in tensors])
