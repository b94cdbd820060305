"""PERSEUS_OFFLINE_NEG: once the rounds are all alike, buckets leave with no agreement.

They go in the order of the plan, on a lane where nothing can be withdrawn. So a rank that departs
from what was learnt has to end the job. The vote at the end of a round remains, to show that all
ranks are there and at the same step; the vote in `step()` goes.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from perseus.errors import HorovodInternalError
from perseus.job import summary
from perseus.torch.gradients import ballot
from perseus.torch.gradients.bucket import Bucket, Origin
from perseus.torch.gradients.gradient import Gradient
from perseus.torch.gradients.layout import Plan

_EQUAL_ROUNDS = 3

# Each rank has a byte of its own at the end of the ballot. That of a rank which has joined is 0.
_PRESENT, _AS_BEFORE, _STEP, _STEP_CYCLE = 1, 2, 4, 64


class Replay:
    def __init__(self, origin: Origin, plan: Plan) -> None:
        self.is_on = False
        self.early: list[Bucket] = []  # may leave during backward, in this order
        self._origin, self._plan = origin, plan
        self._planned = plan.gradients()
        self._own = self._next_own = self._pooled = np.zeros(0, np.uint8)
        self._equal_rounds = 0
        self._steps = 0

    def _use_of(self, votes: np.ndarray) -> np.ndarray:
        return votes[ballot.NEEDS_PLAN : -self._origin.comm.size]

    def needs_vote(self, votes: np.ndarray, at_step: bool) -> bool:
        if self.is_on and at_step and not self._use_of(votes).any():
            self._steps += 1
            return False
        return True

    def sign(self, votes: np.ndarray, gradients: Sequence[Gradient]) -> None:
        """Before the vote."""
        self._next_own = self._use_of(votes).copy()
        is_as_before = np.array_equal(self._next_own, self._own)
        if self.is_on and not is_as_before:
            self.depart(self._difference(votes, gradients))
        mark = _PRESENT + _AS_BEFORE * is_as_before + _STEP * (self._steps % _STEP_CYCLE)
        votes[self._origin.comm.index - self._origin.comm.size] = mark

    def _difference(self, votes: np.ndarray, gradients: Sequence[Gradient]) -> str:
        flags = ballot.FLAG_COUNT - ballot.NEEDS_PLAN
        if votes[ballot.CAME_AGAIN]:
            return f"the gradient of {next(g.name for g in gradients if g.fresh)!r} came again"
        for gradient, now, learnt in zip(self._planned, self._next_own[flags:], self._own[flags:]):
            if now != learnt and gradient.fresh and not now:
                return f"the gradient of {gradient.name!r} has another type, shape or device"
            if now != learnt:
                return f"{gradient.name!r} has {'a new' if now else 'no'} gradient"
        planned = set(self._planned)
        new = next((g.name for g in gradients if g.fresh and g not in planned), "a parameter")
        return f"{new!r} has a new gradient"

    def count(self, votes: np.ndarray, at_step: bool) -> None:
        """After the vote."""
        comm = self._origin.comm
        marks = votes[-comm.size :]
        if self.is_on:
            for rank, mark in zip(comm.ranks, marks):
                if mark != marks[comm.index]:
                    self.depart(f"rank {rank} {'is at another step' if mark else 'has joined'}")
            self._steps += at_step
        elif self._use_of(votes).any():
            is_plain = not votes[ballot.NEEDS_PLAN] and not votes[ballot.CAME_AGAIN]
            is_equal = is_plain and bool((marks & _AS_BEFORE).all())
            self._equal_rounds = self._equal_rounds + 1 if is_equal else 1
            self._own, self._pooled = self._next_own, votes[ballot.FLAG_COUNT : -comm.size]
            self._origin.job.comms.arranged_without_some |= not marks.all()

    def start_if_learnt(self, votes: np.ndarray) -> None:
        """When a round has ended on all ranks in `step()`."""
        origin, comms = self._origin, self._origin.job.comms
        if self.is_on or self._equal_rounds < _EQUAL_ROUNDS or not votes[-origin.comm.size :].all():
            return
        self.is_on = True
        used = {gradient for gradient, flag in zip(self._planned, self._pooled) if flag}
        for bucket in self._plan.buckets:
            count = sum(member.gradient in used for member in bucket.members)
            if 0 < count < len(bucket.members):
                break
            self.early += [bucket] if count else []
        # Two optimizers' buckets could cross on the lane, so the one that learnt last has it.
        if comms.replay_channel is not None and origin.comm is comms.world:
            if earlier := comms.replay_user():
                earlier.leave_lane()
            comms.replay_user = weakref.ref(self)
            for bucket in self._plan.buckets:
                bucket.channel = comms.replay_channel if bucket.gpu is None else bucket.channel
        if origin.comm.index == 0:
            line = f"perseus: {origin.label}: replaying the order of {len(used)} gradients"
            summary.say(origin.job.settings, line)

    def leave_lane(self) -> None:
        for bucket in self._plan.buckets:
            bucket.channel = self._origin.comm.channel

    def end_job(self, how: str) -> str:
        """Returns the reason, which the other ranks raise."""
        reason = (
            f"{self._origin.label} departed from the order that PERSEUS_OFFLINE_NEG=1 has learnt: "
            f"{how}. Unset the variable if the steps of this program differ"
        )
        self._origin.job.engine.fail(reason)
        return reason

    def depart(self, how: str) -> NoReturn:
        raise HorovodInternalError(
            f"on rank {self._origin.job.placement.rank}, {self.end_job(how)}"
        )
