"""PERSEUS_OFFLINE_NEG: once the rounds are all alike, buckets leave with no negotiation.

They go in the order of the plan, on a lane where nothing can be withdrawn. So a rank that departs
from what was learnt has to end the job. The vote at the end of a pass remains, to show that all
ranks are there and at the same step; the one in `step()` goes, unless the gradients were edited.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import NoReturn

from perseus import log
from perseus.errors import HorovodInternalError
from perseus.torch.reducer.bucket import Bucket
from perseus.torch.reducer.gradient import Gradient
from perseus.torch.reducer.step_state import Context
from perseus.torch.reducer.vote import Flag, Number, Vote

_EQUAL_ROUNDS = 3

# A rank's mark in the vote.
_PRESENT, _AS_BEFORE, _STEP, _STEP_CYCLE = 1, 2, 4, 64


class Replay:
    def __init__(
        self, context: Context, buckets: Sequence[Bucket], planned: Sequence[Gradient]
    ) -> None:
        self.is_on = False
        self.early: list[Bucket] = []  # may leave during backward, in this order
        self.steps = 0
        self._context, self._buckets, self._planned = context, buckets, planned
        self._own = self._next_own = self._pooled = b""  # used maps
        self._equal_rounds = self._ordered_rounds = 0
        self._gpu_order = context.job.engine.gpu_ticket_order()
        self._put_in_order: list[Bucket] = []

    def take_gpu_order(self) -> int:
        """A digest of this rank's operations on GPUs since its last vote, in their order."""
        before, self._gpu_order = self._gpu_order, self._context.job.engine.gpu_ticket_order()
        return (self._gpu_order - before) % 2**64

    def sign(self, used: bytes, flags: set[Flag], misfits: Sequence[Gradient]) -> int:
        """Returns this rank's mark."""
        self._next_own = used
        if self.is_on and Flag.NEEDS_PLAN in flags:
            new = repr(misfits[0].name) if misfits else "a parameter"
            self.depart(f"{new} has a new gradient, or one of another type, shape or device")
        if self.is_on and used != self._own and (any(used) or Flag.BACKWARD in flags):
            rows = zip(self._planned, used, self._own)
            name, has = next((each.name, now) for each, now, learnt in rows if now != learnt)
            self.depart(f"{name!r} has {'a new' if has else 'no'} gradient")
        return _PRESENT + _AS_BEFORE * (used == self._own) + _STEP * (self.steps % _STEP_CYCLE)

    def count(self, vote: Vote) -> None:
        comm, marks = self._context.comm, vote.marks
        is_ordered = vote.agrees_on(Number.GPU_ORDER)
        self._ordered_rounds = self._ordered_rounds + any(vote.used) if is_ordered else 0
        if self.is_on:
            for rank, mark in zip(comm.ranks, marks):
                if mark != marks[comm.index] or not vote.agrees_on(Number.POSITION):
                    self.depart(f"rank {rank} {'is at another step' if mark else 'has joined'}")
            self.steps += vote.is_final
        elif any(vote.used):
            is_plain = vote.agrees_on(Number.POSITION) and not (
                Flag.NEEDS_PLAN in vote or Flag.RECALLED in vote
            )
            is_equal = is_plain and all(mark & _AS_BEFORE for mark in marks)
            self._equal_rounds = self._equal_rounds + 1 if is_equal else 1
            self._own, self._pooled = self._next_own, bytes(vote.used)
            self._context.job.comms.arranged_without_some |= not all(marks)

    def start_if_learnt(self, vote: Vote) -> None:
        """After a final vote."""
        context, comms = self._context, self._context.job.comms
        if self.is_on or self._equal_rounds < _EQUAL_ROUNDS or not all(vote.marks):
            return
        self.is_on = True
        used = set(itertools.compress(self._planned, self._pooled))
        for bucket in self._buckets:
            count = sum(member.gradient in used for member in bucket.members)
            if 0 < count < len(bucket):
                break
            self.early += [bucket] if count else []
        # Two optimizers' buckets could cross on the lane, so the one that learnt last has it.
        if comms.replay_channel is not None and context.comm is comms.world:
            if earlier := comms.replay_user():
                earlier.leave_lane()
            comms.replay_user = weakref.ref(self)
            for bucket in self._buckets:
                if bucket.algorithm.gpu is None:
                    bucket.algorithm.channel = comms.replay_channel
            # NCCL needs one order for all operations, which the ranks must have kept for a step.
            for bucket in self._buckets if self._ordered_rounds > 1 else ():
                if bucket.members[0].is_on_first_gpus and not bucket.algorithm.is_in_order:
                    bucket.algorithm.is_in_order = True
                    self._put_in_order.append(bucket)
        if context.comm.index == 0:
            line = f"perseus: {context.label}: replaying the order of {len(used)} gradients"
            log.info(line)

    def leave_lane(self) -> None:
        for bucket in self._buckets:
            bucket.algorithm.channel = self._context.comm.channel
        while self._put_in_order:
            self._put_in_order.pop().algorithm.is_in_order = False

    def depart(self, how: str) -> NoReturn:
        reason = (
            f"{self._context.label} departed from the order that PERSEUS_OFFLINE_NEG=1 has learnt: "
            f"{how}. Unset the variable if the steps of this program differ"
        )
        job = self._context.job
        job.engine.fail(reason)
        raise HorovodInternalError(f"on rank {job.placement.rank}, {reason}", job.engine.fault())
