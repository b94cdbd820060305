"""An optimizer's residuals and outer state, as a part of an elastic job's state.

Each rank has its own residuals. A lost rank's share is lost with it, so the others' count for more.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from perseus.runtime import current
from perseus.torch.ops import objects
from perseus.torch.reducer import checkpoint
from perseus.torch.reducer.checkpoint import Part
from perseus.torch.reducer.outer_state import OuterState, on_host
from perseus.torch.reducer.reducer import Reducer
from perseus.torch.reducer.residual import Amount, Residual
from perseus.torch.sync import outer_step


def _residuals(reducer: Reducer) -> Iterator[tuple[tuple[str, str], Residual]]:
    for gradient in reducer.gradients:
        for kind in checkpoint.KINDS:
            yield (kind, gradient.name), getattr(gradient, kind)


class Residuals:
    """A plain optimizer has no reducer, and none."""

    def __init__(self) -> None:
        self._saved: Part = {}  # it is replaced, and never changed
        self._loaded: set[str] = set()  # as if no exchange had been under way
        self._has_share = self._had_share = False  # it may be of zeros; a newcomer has none

    def save(self, reducer: Reducer | None) -> None:
        self._had_share = self._has_share
        if reducer:
            self._saved, outer = checkpoint.snapshot(reducer), reducer.step.outer
            self._loaded = outer.loaded.union(*(each.restarts for each in outer.exchanges))

    def restore(self, reducer: Reducer | None) -> None:
        if reducer is None:
            return
        with reducer.exclusive():
            reducer.leave_job()
        self._has_share = self._had_share
        saved, step = self._saved, reducer.step
        if not saved:  # the optimizer has been made a distributed one since
            return
        for counter in ("updates", "held_steps", "rounds"):
            setattr(step, counter, saved["progress"][counter])
        shared, momentum = on_host(saved["shared"]), on_host(saved["momentum"])
        step.outer = OuterState(saved["local_steps"], shared, momentum, set(self._loaded))
        for (kind, name), residual in _residuals(reducer):
            amount = saved[kind].get(name)
            residual.kept = amount and Amount(amount["tensor"].clone(), amount["loss_scale"])

    def wire_state(self, reducer: Reducer | None, with_exchanges: bool) -> Part | None:
        """Of the last `save`, which leaves exchanges in the reducer until the next step."""
        if reducer is None:
            return None
        outer = reducer.step.outer
        is_unchanged = with_exchanges and outer.steps == self._saved["local_steps"]
        # A host that lags has yet to begin its part, and may be waiting for this one.
        if is_unchanged and all(each.wait(give_way=1) for each in outer.exchanges):
            exchanges = checkpoint.save_exchanges(reducer)
            return {**self._saved, "exchanges": exchanges, "is_whole": True}
        return {**self._saved, "loaded": sorted(self._loaded), "exchanges": [], "is_whole": False}

    def load(
        self, reducer: Reducer, part: Part, shares: list[Part], growth: float, is_same_job: bool
    ) -> None:
        """Takes over the residuals of `shares`, in a job with `growth` times as many ranks."""
        settings, config = current.job().settings, reducer.config
        checkpoint.require_fit(reducer, part)
        checkpoint.load(reducer, settings, part, is_same_job)
        if config.ranks is not None and growth != 1:  # which of them were in the set is not known
            shares = []
        checkpoint.load_residuals(reducer, settings, shares, growth if config.average else 1.0)
        self._has_share = True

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
