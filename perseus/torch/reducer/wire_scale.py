"""PERSEUS_ALLREDUCE_GRADIENT_SCALE=auto: a power of two for each bucket, from its last results."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch

from perseus._core import Compress
from perseus.torch.ops import collectives
from perseus.torch.ops.options import MAXIMUM
from perseus.torch.reducer.algorithm import BucketAlgorithm
from perseus.torch.reducer.gradient import Gradient, extremes
from perseus.torch.reducer.step_state import Context

# The largest sum is brought near this. It may grow 16-fold before FP16 overflows and is sent again.
_TARGET_EXPONENT = 12
_LARGEST_EXPONENT = 60
_DECAY = 0.25  # of a peak in each round, so that gradients which come in spikes do not overflow


class AutomaticScales:
    def __init__(self, context: Context) -> None:
        self._context = context
        config = context.config
        self._sum_by_result = context.comm.size / config.predivide if config.average else 1.0

    @property
    def _peaks(self) -> dict[str, float]:
        """Of each gradient's sum on the wire."""
        return self._context.step.peaks

    def measure(self, planned: Sequence[Gradient], buckets: Sequence[BucketAlgorithm]) -> None:
        """All ranks call this after a round. A rank may have missed a result, so they compare."""
        found = dict.fromkeys(planned, -1.0)
        for bucket in filter(self._has_scale, buckets):
            results = [(each, result) for each, result in bucket.on_wire() if result.numel()]
            ends = [end for _, result in results for end in extremes(result.detach())]
            peaks = torch.stack(ends).view(-1, 2).abs().amax(1).tolist() if ends else []
            for (gradient, _), peak in zip(results, peaks):
                found[gradient] = max(found[gradient], peak if math.isfinite(peak) else -1.0)
        table = torch.tensor(list(found.values()), dtype=torch.float64, device="cpu")
        name, comm = f"{self._context.label}.scales", self._context.comm
        collectives.allreduce(table, name, MAXIMUM, in_place=True, wait=True, comm=comm)
        for gradient, peak in zip(planned, table.tolist()):
            if peak >= 0:
                earlier = self._peaks.get(gradient.name, 0.0) * _DECAY
                self._peaks[gradient.name] = max(peak * self._sum_by_result, earlier)
        self.apply(buckets)

    def apply(self, buckets: Sequence[BucketAlgorithm]) -> None:
        """A bucket of which nothing is known yet travels in FP32."""
        for bucket in filter(self._has_scale, buckets):
            names = (member.gradient.name for member in bucket.members)
            peaks = [self._peaks[name] for name in names if name in self._peaks]
            if not peaks:
                bucket.options = dataclasses.replace(
                    bucket.usual_options, compress=Compress.NOWHERE
                )
                continue
            exponent = _TARGET_EXPONENT - math.frexp(max(peaks))[1] if any(peaks) else math.inf
            scale = 2.0 ** max(min(exponent, _LARGEST_EXPONENT), -_LARGEST_EXPONENT)
            if not bucket.options.compresses or bucket.options.compression_scale != scale:
                bucket.options = dataclasses.replace(bucket.usual_options, compression_scale=scale)

    def _has_scale(self, bucket: BucketAlgorithm) -> bool:
        return bucket.casts_to_fp16 and bucket.is_fused
