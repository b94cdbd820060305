"""What an optimizer carries over between steps, as a part of an elastic job's state.

Each rank has its own. A lost rank's share is lost with it, so the others' count for more.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch

from perseus.job import current
from perseus.torch.gradients.carry import Amount, Carry
from perseus.torch.gradients.course import Progress
from perseus.torch.gradients.reducer import Reducer
from perseus.torch.ops import objects


def _carries(reducer: Reducer) -> Iterator[tuple[tuple[str, str], Carry]]:
    for gradient in reducer.gradients:
        yield (gradient.name, "held"), gradient.held
        yield (gradient.name, "rest"), gradient.rest


def _copy(amount: Amount) -> Amount:
    return Amount(amount.tensor.clone(), amount.loss_scale)


class Leftovers:
    """A plain optimizer has no reducer, and none."""

    def __init__(self) -> None:
        self._progress = Progress()
        self._amounts: dict[tuple[str, str], Amount] = {}
        self._has_share = self._had_share = False  # it may be of zeros; a newcomer has none

    def save(self, reducer: Reducer | None) -> None:
        self._had_share = self._has_share
        if reducer:
            self._progress = dataclasses.replace(reducer.course.progress)
            self._amounts = {key: _copy(each.kept) for key, each in _carries(reducer) if each.kept}

    def restore(self, reducer: Reducer | None) -> None:
        if reducer is None:
            return
        reducer.abandon_step()
        self._has_share = self._had_share
        reducer.course.progress = dataclasses.replace(self._progress, choice=None)
        for key, carry in _carries(reducer):
            carry.kept = _copy(self._amounts[key]) if key in self._amounts else None

    def sync(self, reducer: Reducer | None) -> None:
        """A rank that was a commit behind rank 0, or ahead, has nothing that fits."""
        job = current.job()
        if reducer is None or not job.settings.carrying:
            return
        course = reducer.course
        has_share = self._has_share or any(carry.kept for _, carry in _carries(reducer))
        self._has_share = True
        own = course.progress.updates, course.progress.held_steps, has_share
        everyone = objects.allgather_object(own, "leftovers", job.comms.world)
        course.progress.updates, course.progress.held_steps, _ = everyone[0]
        holders = [rank for rank, told in everyone.items() if told == (*everyone[0][:2], True)]
        is_mean = reducer.method.average and reducer.method.ranks is None
        for _, carry in _carries(reducer):
            if job.placement.rank not in holders:
                carry.kept = None
            elif carry.kept and is_mean:
                with torch.no_grad():
                    carry.kept.tensor.mul_(len(everyone) / len(holders))
