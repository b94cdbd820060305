"""Warns once if FP16 with a fixed scale keeps overflowing, or flushes much of the gradients."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import torch

from perseus import log
from perseus.torch.ops import shards
from perseus.torch.ops.options import ReduceOptions

_LARGEST, _FLUSHED = 65504.0, 2.0**-25
_FIRST_ROUNDS, _INTERVAL = 8, 16  # after those, only one round in so many is looked at
_STRIDE = 17  # of the elements that are looked at for flushing
_MUCH = 0.1  # of the elements that are not zero
_OFTEN, _RECENT = 4, 8  # rounds

_ADVICE = (
    "With PERSEUS_ALLREDUCE_DTYPE, PERSEUS_ALLREDUCE_GRADIENT_SCALE and AIAK_FP16_COMPRESSION "
    "unset, and no Compression.fp16, gradients cross in 16 bits that do neither"
)


class Fp16Watch:
    """One rank has it, and goes by its own gradients."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._rounds, self._has_warned = ranks, 0, False
        self._found: dict[str, torch.Tensor] = {}  # by operation, on its device until the end
        self._overflows: collections.deque[bool] = collections.deque(maxlen=_RECENT)
        self._flushes: collections.deque[bool] = collections.deque(maxlen=_RECENT)

    def look(self, name: str, sources: Sequence[torch.Tensor], options: ReduceOptions) -> None:
        """At what is about to be sent."""
        is_due = self._rounds < _FIRST_ROUNDS or self._rounds % _INTERVAL == 0
        flats = [shards.flat(each) for each in sources if each.numel()] if is_due else []
        if self._has_warned or not flats or flats[0].dtype is not torch.float32:
            return
        scale = options.prescale * options.compression_scale
        peak = torch.stack([end for each in flats for end in torch.aminmax(each)]).abs().max()
        sizes = torch.cat([each[::_STRIDE] for each in flats]).abs()
        overflows = peak.isfinite() & (peak > _LARGEST / scale / self._ranks)
        flushed = ((sizes > 0) & (sizes <= _FLUSHED / scale)).sum()
        self._found[name] = torch.stack([overflows.long(), flushed, (sizes > 0).sum()])

    def after_round(self, label: str) -> None:
        found, self._found, self._rounds = self._found, {}, self._rounds + 1
        if not found:
            return
        overflows, flushed, seen = map(sum, zip(*(each.tolist() for each in found.values())))
        self._overflows.append(overflows > 0)
        self._flushes.append(flushed > _MUCH * seen)
        if sum(self._overflows) >= _OFTEN:
            trouble = "often overflow FP16 at this scale, and are then sent again in FP32"
        elif sum(self._flushes) >= _OFTEN:
            trouble = f"are too small for FP16 at this scale: {flushed / seen:.0%} flush to zero"
        else:
            return
        self._has_warned = True
        log.warn(f"{label}: the gradients {trouble}. {_ADVICE}", stacklevel=2)
