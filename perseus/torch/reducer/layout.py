"""Cuts the gradients, in the order that the ranks have agreed on, into buckets."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from perseus.torch import cuda
from perseus.torch.reducer import algorithm
from perseus.torch.reducer.algorithm import BucketAlgorithm, Member
from perseus.torch.reducer.bucket import Bucket
from perseus.torch.reducer.config import Choice
from perseus.torch.reducer.policy import SyncPolicy

# By default: enough buckets to overlap with backward and keep the lanes busy, yet large enough
# that agreeing on one costs nothing beside sending it.
_DEFAULT_BUCKETS = 8
_SMALLEST_BUCKET = 1 << 20
_LARGEST_BUCKET = 16 << 20


class BucketLayout:
    """It asks the parameters nothing later on, when they may have changed on some ranks only."""

    def __init__(self, policy: SyncPolicy, runs: Sequence[Sequence[Member]]) -> None:
        """Members of different `runs` never share a bucket."""
        self._policy, self._context = policy, policy.context
        members = [member for run in runs for member in run if not member.is_sparse]
        self._runs = [
            [(each, algorithm.choose(self._context, each, members)) for each in run] for run in runs
        ]
        self.total_bytes = sum(member.nbytes for member in members)
        self.total_count = sum(member.shape.numel() for member in members)
        self.device = members[0].device if members else torch.device("cpu")
        self.gpus = sorted({each.gpu for run in runs for each in run if each.gpu is not None})
        # On a GPU, DDP's own buckets need no packing, and its users have tuned their size.
        self.follows_ddp = bool(self.gpus) and any(x.gradient.home is not None for x in members)

    def wait_for_gpus(self) -> None:
        for gpu in self.gpus:
            cuda.finish(gpu)

    def grouping(self, choice: Choice) -> list[int]:
        """Equal for choices that give the same buckets."""
        return [len(group) for _, group in self._groups(choice)]

    def buckets(self, choice: Choice) -> list[Bucket]:
        buckets, groups = [], list(self._groups(choice))
        for index, (kind, group) in enumerate(groups):
            name = f"{self._context.label}.bucket {index} ({group[0].gradient.name}, ...)"
            buckets.append(
                Bucket(kind(self._context, name, group, choice), self._policy, len(groups) == 1)
            )
        return buckets

    def _bucket_bytes(self, choice: Choice) -> float:
        settings = self._context.job.settings
        if settings.bucket_count:
            return self.total_bytes / settings.bucket_count
        usual = min(max(self.total_bytes / _DEFAULT_BUCKETS, _SMALLEST_BUCKET), _LARGEST_BUCKET)
        if settings.fusion_bytes is not None:
            return min(math.inf if self.follows_ddp else usual, settings.fusion_bytes)
        return math.inf if self.follows_ddp else usual * choice.size_factor

    def _groups(self, choice: Choice) -> Iterator[tuple[type[BucketAlgorithm], list[Member]]]:
        """A bucket has one algorithm, type and place. The tensor that fills it closes it."""
        limit = self._bucket_bytes(choice)
        for run in self._runs:
            filling: dict[tuple[Any, ...], list[Member]] = {}
            sizes: dict[tuple[Any, ...], int] = {}
            for member, kind in run:
                key = kind, member.dtype, member.neighbourhood
                filling.setdefault(key, []).append(member)
                sizes[key] = sizes.get(key, 0) + member.nbytes
                if sizes[key] >= limit or not kind.is_fused:
                    del sizes[key]
                    yield kind, filling.pop(key)
            yield from ((key[0], group) for key, group in filling.items())
