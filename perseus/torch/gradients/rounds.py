"""A round reduces every gradient that is fresh on any rank.

Buckets that backward completes are sent from its hooks. The round then closes with a vote, in
which ranks pool which gradients they have, and sends the rest. So a parameter that one rank did
not use counts as zero there, and one that no rank used is not sent and keeps `grad` None.
"""

from __future__ import annotations

import collections
import dataclasses
import time
from collections.abc import Collection, Sequence
from typing import NoReturn

import numpy as np
import torch

from perseus._core import ReduceOp
from perseus.errors import HorovodInternalError
from perseus.torch import cuda
from perseus.torch.gradients import accumulation, ballot, downsampling, loose, scattering
from perseus.torch.gradients.arrivals import NEVER
from perseus.torch.gradients.bucket import Bucket, Origin
from perseus.torch.gradients.gradient import Gradient
from perseus.torch.gradients.planner import Planner
from perseus.torch.ops.options import ReduceOptions


@dataclasses.dataclass(frozen=True)
class Patience:
    """Lets the vote be withdrawn: when all ranks are stuck, or after `seconds` unless negative."""

    seconds: float


class Rounds:
    def __init__(self, origin: Origin) -> None:
        self.job, self.comm = origin.job, origin.comm
        self.epoch = self.job.comms.epoch
        self._label, self._method, self._course = origin.label, origin.method, origin.course
        self._course.window = self.job.settings.accumulated_steps
        self._planner = Planner(origin)
        self._vote = ReduceOptions(ReduceOp.MAX, is_gradient=True).for_type(torch.uint8).core
        self._incomplete: list[Bucket] = []  # those that this pass may still send
        self._began: float | None = None
        self._wants_plan = False

    @property
    def gpu(self) -> int | None:
        return self._planner.plan.gpu

    @property
    def knows_progress(self) -> bool:
        """The ranks compare theirs when they plan. Until then it may differ, after a join."""
        return bool(self._planner.planned)

    def plan_again(self) -> None:
        """When this round closes, because gradients now arrive in another order."""
        self._wants_plan = True

    def begin_pass(self, sends: bool) -> None:
        replay, self._incomplete = self._planner.running_replay, []
        if sends and not self._course.holds:
            self._incomplete = replay.early if replay else self._planner.plan.buckets
            self._began = time.perf_counter()
        for bucket in self._incomplete:
            bucket.missing = len(bucket.members)

    def send_complete_buckets(self, streams: Collection[int]) -> int:
        """Returns how many more gradients have to arrive before another can be complete."""
        if self._planner.running_replay:
            return self._send_in_order(streams)
        incomplete = []
        for bucket in self._incomplete:
            if bucket.missing > 0:
                incomplete.append(bucket)
            elif bucket.handle is None:
                self._send_early(bucket, streams)
        self._incomplete = incomplete
        return min((each.missing for each in incomplete), default=NEVER)

    def _send_in_order(self, streams: Collection[int]) -> int:
        for index, bucket in enumerate(self._incomplete):
            if bucket.missing > 0:
                self._incomplete = self._incomplete[index:]
                return bucket.missing
            if bucket.handle is None:
                self._send_early(bucket, streams)
            if bucket.handle is None:
                break
        self._incomplete = []
        return NEVER

    def _send_early(self, bucket: Bucket, streams: Collection[int]) -> None:
        if self._course.window > 1:
            if not bucket.is_on_current_stream(streams):
                return
            accumulation.merge((member.gradient for member in bucket.members), self._course)
        bucket.send_if_all_fit(streams)

    def abandon_pass(self) -> None:
        replay = self._planner.running_replay
        if replay and any(bucket.handle for bucket in replay.early):
            replay.end_job("a backward pass ended halfway")

    def close(self, gradients: Sequence[Gradient], patience: Patience | None = None) -> bool | None:
        """Ends the round; with `patience`, from inside backward.

        Returns whether it was the last one before the step, on all ranks. Returns None if the vote
        was withdrawn: the round then stays open, with nothing in flight.
        """
        replay = self._planner.running_replay
        try:
            return self._close(gradients, patience)
        except BaseException as error:
            if replay:  # its buckets would wait for ever
                replay.end_job(f"{type(error).__name__} ended a round halfway")
            raise

    def _close(self, gradients: Sequence[Gradient], patience: Patience | None) -> bool | None:
        began, self._began = self._began or time.perf_counter(), None
        planner, replay, at_step = self._planner, self._planner.replay, patience is None
        if self.job.settings.perf_check_steps and self.gpu is not None:
            cuda.finish(self.gpu)  # or a slow GPU's time would count as waiting for others
        self._recall_unused(gradients, at_step)
        end = ballot.FLAG_COUNT + len(planner.planned)
        votes = np.zeros(end + (self.comm.size if replay else 0), np.uint8)
        votes[ballot.MORE_TO_COME] = not at_step
        votes[ballot.HOLDS if self._course.holds else ballot.UPDATES] = self.knows_progress
        votes[ballot.NEEDS_PLAN], self._wants_plan = self._wants_plan, False
        ballot.fill(votes, planner.plan, gradients)
        if replay:
            if not replay.needs_vote(votes, at_step):
                return True
            replay.sign(votes, gradients)
        if not self._pool(votes, patience):
            if replay and replay.is_on:
                replay.depart("the other ranks did not make this backward pass")
            self.settle()
            self._course.note_results(gradients)
            return None
        if votes[ballot.HOLDS] and votes[ballot.UPDATES]:
            self._end_job_out_of_step()
        if replay:
            replay.count(votes, at_step)

        used = votes[ballot.FLAG_COUNT : end]
        has_sent = used.any() and self._reduce(
            None if used.all() else {g for g, u in zip(planner.planned, used) if u}
        )
        if votes[ballot.NEEDS_PLAN]:
            self._reduce(planner.plan_anew(gradients))
        elif has_sent:
            planner.after_round(time.perf_counter() - began)
        if votes[ballot.CAME_AGAIN]:
            return self._close(gradients, patience)
        if replay and replay.is_on:
            return True
        if replay and replay is planner.replay and not votes[ballot.MORE_TO_COME]:
            replay.start_if_learnt(votes)
        return not votes[ballot.MORE_TO_COME]

    def _end_job_out_of_step(self) -> NoReturn:
        reason = (
            f"{self._label}: under PERSEUS_ACCUMULATE_N_STEPS some ranks have called step() more "
            "often than others. Between updates each rank has its own gradients, so they must not "
            "decide whether to step"
        )
        self.job.engine.fail(reason)
        raise HorovodInternalError(reason)

    def _pool(self, votes: np.ndarray, patience: Patience | None) -> bool:
        address, count, name = votes.ctypes.data, len(votes), f"{self._label}.vote"
        handle = self.comm.channel.allreduce(
            self._vote, name, (count,), address, address, count, None, votes, False
        )
        if patience is None:
            return handle.wait()
        # A replay cannot give up on a rank that is only busy.
        return handle.wait(True, -1.0 if self._planner.running_replay else patience.seconds)

    def _recall_unused(self, gradients: Sequence[Gradient], at_step: bool) -> None:
        """What earlier steps have left may be due, although this one has nothing to add."""
        accumulation.recall_unused(gradients, self._course)
        downsamples = self.job.settings.downsampling > 1 and not self._course.holds
        if downsamples and (not at_step or any(gradient.fresh for gradient in gradients)):
            downsampling.recall_unused(gradients)

    def _reduce(self, used: set[Gradient] | None) -> bool:
        """All ranks have voted, so all are here and no wait can be in vain. None means all.

        Returns whether gradients were sent, and not only held.
        """
        course, planner = self._course, self._planner
        gradients = planner.planned if used is None else [g for g in planner.planned if g in used]
        if course.holds:
            sparse = {gradient for gradient, is_sparse in planner.plan.loose if is_sparse}
            accumulation.hold(gradients, sparse, course, f"{self._label}.held", self.comm)
        else:
            if self._method.sums or self._method.shards or course.window > 1:
                self._prepare([g for g in gradients if not (g.bucket and g.bucket.handle)])
            self._send_and_wait(used)
            planner.adjust_scales()
        if self.job.settings.carrying:
            course.is_spoiled = not all(gradient.result_is_finite for gradient in gradients)
            course.note_results(planner.planned[::-1])
            self.job.comms.arranged_without_some = True
        return not course.holds

    def _prepare(self, unsent: Sequence[Gradient]) -> None:
        for gradient in unsent if self._method.sums else ():
            gradient.undo_sum(self.comm.size)
        for gradient in unsent if self._method.shards else ():
            scattering.take_back(gradient, self.comm)
        if self._course.window > 1:
            accumulation.merge(unsent, self._course)

    def _send_and_wait(self, used: set[Gradient] | None) -> None:
        plan = self._planner.plan
        chosen = (
            (bucket, bucket.members)
            if used is None
            else (bucket, [member for member in bucket.members if member.gradient in used])
            for bucket in plan.buckets
        )
        wanted = collections.deque((bucket, members) for bucket, members in chosen if members)
        scattered = [
            each[0].gradient
            for kind, each in wanted
            if isinstance(kind, scattering.ScatteredBucket)
        ]
        check = self.job.settings.checks_finite
        stores = [
            loose.send(each, f"{self._label}.{each.name}", sparse, self._method, self.comm, check)
            for each, sparse in plan.loose
            if used is None or each in used
        ]
        while wanted:
            for bucket, members in wanted:
                bucket.forget_if_withdrawn()
                if bucket.handle is None:
                    bucket.send(members)
            bucket = wanted[0][0]
            assert bucket.handle is not None
            if not bucket.handle.wait():
                continue
            if bucket.goes_on():
                wanted.rotate(-1)
            else:
                bucket.land()
                bucket.handle = None
                wanted.popleft()
        for store in stores:
            store()
        if scattered:
            scattering.mark_norms(scattered, f"{self._label}.norms of gradients", self.comm)

    def settle(self, buckets: Sequence[Bucket] = ()) -> None:
        """Waits until these buckets, or else all, are not in flight, and so may be touched."""
        replay = self._planner.running_replay
        for bucket in buckets or self._planner.plan.buckets:
            if bucket.handle is not None and replay:
                replay.depart(
                    f"the gradients beside {bucket.members[0].gradient.name!r} came again"
                )
            if bucket.handle is not None and bucket.handle.wait(True, self.job.settings.timeout):
                bucket.land()
            bucket.forget_if_withdrawn()
