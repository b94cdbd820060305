"""Gradients that travel one by one, after backward: sparse ones, and a user's compressed ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from perseus._core import ReduceOp
from perseus.torch.ops import collectives, rows
from perseus.torch.reducer.algorithm import Batch, BucketAlgorithm, Member
from perseus.torch.reducer.gradient import elements
from perseus.torch.reducer.step_state import Context


class _Verdict(list[int]):
    """Gets the index of its batch's one member, if `end_round` finds that it was not finite."""

    def __init__(self, grad: torch.Tensor) -> None:
        self.is_finite = elements(grad).isfinite().all()


class Compressed(BucketAlgorithm):
    is_fused = overlaps = False
    _finish: Callable[[], torch.Tensor]

    @classmethod
    def accepts(cls, context: Context, member: Member, members: Sequence[Member]) -> bool:
        return context.config.compressor is not None

    def start(self, batch: Batch) -> None:
        self._start(batch, batch.targets[0].detach().copy_(batch.sources[0].detach()))

    def _start(self, batch: Batch, grad: torch.Tensor) -> None:
        """It may overwrite `grad`."""
        config, comm = self.context.config, self.context.comm
        batch.bad_sources = self._unless_finite(grad)
        sent, ctx = config.compressor.compress(grad) if config.compressor else (grad, None)
        handle = collectives.allreduce(sent, self.name, config.exact_options(), True, comm=comm)
        decompress = config.compressor.decompress if config.compressor else lambda each, _: each
        self._finish = lambda: decompress(handle.result_in_stream(), ctx)

    def _result(self, batch: Batch) -> torch.Tensor:
        result: torch.Tensor = vars(self).pop("_finish")()
        batch.bad_targets = self._unless_finite(result)
        return result

    def finalize(self, batch: Batch) -> None:
        batch.targets[0].detach().copy_(self._result(batch))

    def _unless_finite(self, grad: torch.Tensor) -> list[int]:
        return _Verdict(grad) if self.options.check_finite else []

    @classmethod
    def end_round(cls, context: Context, batches: Sequence[Batch]) -> None:
        """Waits for each GPU once, and not for each gradient."""
        by_device: dict[torch.device, list[_Verdict]] = {}
        for each in (x for batch in batches for x in (batch.bad_sources, batch.bad_targets)):
            if isinstance(each, _Verdict):
                by_device.setdefault(each.is_finite.device, []).append(each)
        for verdicts in by_device.values():
            found = torch.stack([each.is_finite for each in verdicts]).tolist()
            for verdict, is_finite in zip(verdicts, found):
                verdict[:] = [] if is_finite else [0]


class Sparse(Compressed):
    """Gathers every rank's rows. Coalescing then adds up those that several ranks have."""

    is_sparse = True

    @classmethod
    def accepts(cls, context: Context, member: Member, members: Sequence[Member]) -> bool:
        if context.config.op != ReduceOp.SUM and not context.config.sparse_as_dense:
            name = member.gradient.name
            raise ValueError(f"the sparse gradient of {name!r} can only be summed or averaged")
        return True

    def start(self, batch: Batch) -> None:
        config, [grad] = self.context.config, batch.sources
        if config.sparse_as_dense:
            return self._start(batch, grad.detach().to_dense())
        grad = grad.detach() if grad.sparse_dim() == 1 else grad.detach().to_dense().to_sparse(1)
        batch.bad_sources = self._unless_finite(grad)
        finish = rows.sparse_sum(grad.coalesce(), self.name, config.average, self.context.comm)
        self._finish = lambda: finish().coalesce()

    def finalize(self, batch: Batch) -> None:
        result = self._result(batch)
        batch.targets[0] = result if result.is_sparse else result.to_sparse(1)
