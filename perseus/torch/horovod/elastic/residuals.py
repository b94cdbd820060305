"""An optimizer's residuals and outer state, as a part of an elastic job's state.

Each rank has its own residuals. A lost rank's share is lost with it, so the others' count for more.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from perseus.runtime import current
from perseus.torch.ops import objects
from perseus.torch.reducer.outer_state import OuterState
from perseus.torch.reducer.reducer import Reducer
from perseus.torch.reducer.residual import Amount, Residual
from perseus.torch.sync import outer_step


def _residuals(reducer: Reducer) -> Iterator[tuple[tuple[str, str], Residual]]:
    for gradient in reducer.gradients:
        yield (gradient.name, "held"), gradient.held
        yield (gradient.name, "unsent"), gradient.residual


def _copy(amount: Amount) -> Amount:
    return Amount(amount.tensor.clone(), amount.loss_scale)


class Residuals:
    """A plain optimizer has no reducer, and none."""

    def __init__(self) -> None:
        self._progress, self._outer = (0, 0, 0), OuterState()
        self._amounts: dict[tuple[str, str], Amount] = {}
        self._has_share = self._had_share = False  # it may be of zeros; a newcomer has none

    def save(self, reducer: Reducer | None) -> None:
        self._had_share = self._has_share
        if reducer:
            self._progress = reducer.step.updates, reducer.step.held_steps, reducer.step.rounds
            self._outer = reducer.step.outer.without_exchanges()
            self._amounts = {
                key: _copy(each.kept) for key, each in _residuals(reducer) if each.kept
            }

    def restore(self, reducer: Reducer | None) -> None:
        if reducer is None:
            return
        with reducer.exclusive():
            reducer.leave_job()
        self._has_share = self._had_share
        reducer.step.updates, reducer.step.held_steps, reducer.step.rounds = self._progress
        reducer.step.outer = self._outer.without_exchanges()
        for key, residual in _residuals(reducer):
            residual.kept = _copy(self._amounts[key]) if key in self._amounts else None

    def pool_weights(self, reducer: Reducer | None) -> None:
        """All are about to take rank 0's weights, which lack the other hosts' local steps."""
        job = current.job()
        if reducer is None or not job.settings.local_steps or reducer.config.ranks is not None:
            return
        with reducer.exclusive():
            reducer.disconnect()  # so that all start alike, newcomers or not
        step = reducer.step
        told = list(
            objects.allgather_object(step.outer.steps, "local steps", job.comms.world).values()
        )
        if told[0]:
            names = objects.broadcast_object(list(step.outer.shared), 0, "names of shared weights")
            found = {g.name: g.parameter for g in reducer.gradients if g.name in names}
            share = (step.outer.steps == told[0]) * len(told) / told.count(told[0])
            outer_step.average(
                reducer.get_state(), dict(sorted(found.items())), "weights", job.comms.world, share
            )
        # One host makes no outer steps, and would leave the shared weights behind.
        own = (
            step.outer.without_exchanges()
            if job.comms.host and job.placement.rank == 0
            else OuterState()
        )
        step.outer = objects.broadcast_object(own, 0, "outer state")

    def sync(self, reducer: Reducer | None) -> None:
        """A rank that was a commit behind rank 0, or ahead, has nothing that fits."""
        job = current.job()
        if reducer is None or not job.settings.residual_variables:
            return
        step = reducer.step
        has_share = self._has_share or any(residual.kept for _, residual in _residuals(reducer))
        self._has_share = True
        own = step.updates, step.held_steps, has_share
        everyone = objects.allgather_object(own, "residuals", job.comms.world)
        step.updates, step.held_steps, _ = everyone[0]
        holders = [rank for rank, told in everyone.items() if told == (*everyone[0][:2], True)]
        is_mean = reducer.config.average and reducer.config.ranks is None
        for _, residual in _residuals(reducer):
            if job.placement.rank not in holders:
                residual.kept = None
            elif residual.kept and is_mean:
                with torch.no_grad():
                    residual.kept.tensor.mul_(len(everyone) / len(holders))
