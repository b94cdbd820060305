"""Cuts the gradients, in the order that the ranks have agreed on, into buckets."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Optional

import torch

from perseus.torch.gradients import downsampling, power_sgd, scattering
from perseus.torch.gradients.bucket import Bucket, Member, Origin
from perseus.torch.gradients.gradient import Choice, Gradient

# By default: enough buckets to overlap with backward and keep the lanes busy, yet large enough
# that agreeing on one costs nothing beside sending it.
_DEFAULT_BUCKETS = 8
_SMALLEST_BUCKET = 1 << 20
_LARGEST_BUCKET = 16 << 20

_Kind = tuple[type[Bucket], torch.dtype, Optional[int]]  # with the GPU


@dataclasses.dataclass
class Plan:
    buckets: list[Bucket] = dataclasses.field(default_factory=list)
    loose: list[tuple[Gradient, bool]] = dataclasses.field(default_factory=list)  # and if sparse
    gpu: int | None = None  # if a bucket is on one

    def gradients(self) -> list[Gradient]:
        """In the order that all ranks share."""
        bucketed = [member.gradient for bucket in self.buckets for member in bucket.members]
        return bucketed + [gradient for gradient, _ in self.loose]


class Layout:
    """It asks the parameters nothing later on, when they may have changed on some ranks only."""

    def __init__(
        self, origin: Origin, runs: Sequence[Sequence[Member]], loose: list[tuple[Gradient, bool]]
    ) -> None:
        """Members of different `runs` never share a bucket."""
        self._origin, self._runs, self._loose = origin, runs, loose
        members = [member for run in runs for member in run]
        self.total_bytes = sum(member.nbytes for member in members)
        self._never_waiting = downsampling.never_waiting(members, origin.job.settings.downsampling)
        self.gpu = next((member.gpu for member in members if member.gpu is not None), None)

    def grouping(self, choice: Choice) -> list[int]:
        """Equal for choices that give the same buckets."""
        return [len(group) for _, group in self._groups(choice)]

    def plan_for(self, choice: Choice) -> Plan:
        buckets = []
        for index, (kind, group) in enumerate(self._groups(choice)):
            name = f"{self._origin.label}.bucket {index} ({group[0].gradient.name}, ...)"
            buckets.append(kind(self._origin, name, group, choice))
        return Plan(buckets, self._loose, self.gpu)

    def _bucket_bytes(self, choice: Choice) -> float:
        settings = self._origin.job.settings
        if settings.bucket_count:
            return self.total_bytes / settings.bucket_count
        usual = min(max(self.total_bytes / _DEFAULT_BUCKETS, _SMALLEST_BUCKET), _LARGEST_BUCKET)
        if settings.fusion_bytes is not None:
            return min(usual, settings.fusion_bytes)
        return usual * choice.size_factor

    def _class_for(self, member: Member) -> type[Bucket]:
        settings = self._origin.job.settings
        if self._origin.comm.size == 1:
            return Bucket
        if scattering.is_worthwhile(self._origin, member):
            return scattering.ScatteredBucket
        if settings.power_sgd and power_sgd.is_worthwhile(member, settings.power_sgd_rank):
            return power_sgd.PowerSgdBucket
        if member.gradient in self._never_waiting:
            return downsampling.WholeBucket
        return downsampling.DownsampledBucket if settings.downsampling > 1 else Bucket

    def _groups(self, choice: Choice) -> Iterator[tuple[type[Bucket], list[Member]]]:
        """A bucket has one kind, and closes with the tensor that takes it to the limit."""
        limit = self._bucket_bytes(choice)
        for run in self._runs:
            filling: dict[_Kind, list[Member]] = {}
            sizes: dict[_Kind, int] = {}
            for member in run:
                kind = self._class_for(member), member.dtype, member.gpu
                filling.setdefault(kind, []).append(member)
                sizes[kind] = sizes.get(kind, 0) + member.nbytes
                if sizes[kind] >= limit or kind[0] is scattering.ScatteredBucket:
                    del sizes[kind]
                    yield kind[0], filling.pop(kind)
            yield from ((kind[0], group) for kind, group in filling.items())
