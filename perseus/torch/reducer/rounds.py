"""One reducer's traffic in one job. A round reduces every gradient that is dirty on any rank.

Buckets that backward completes leave at once. The vote then pools which gradients the ranks have,
and the rest is sent. So a parameter that one rank did not use counts as zero there, and one that no
rank used is not sent.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import time
import weakref
from collections.abc import Collection, Sequence
from typing import NoReturn

import torch

from perseus import _core, log
from perseus.errors import HorovodInternalError
from perseus.settings import AUTO
from perseus.torch import cuda
from perseus.torch.reducer import gpus, negotiation
from perseus.torch.reducer.algorithm import BucketAlgorithm, Streams
from perseus.torch.reducer.bucket import Bucket, Delivery, Pinned
from perseus.torch.reducer.config import Choice
from perseus.torch.reducer.fp16_watch import Fp16Watch
from perseus.torch.reducer.gradient import OWN, Gradient
from perseus.torch.reducer.label import Label, is_one_optimizer
from perseus.torch.reducer.layout import BucketLayout
from perseus.torch.reducer.policy import SyncPolicy
from perseus.torch.reducer.replay import Replay
from perseus.torch.reducer.tuning import Tuner
from perseus.torch.reducer.vote import Flag, Number, Vote
from perseus.torch.reducer.wire_bits import AutomaticBits
from perseus.torch.reducer.wire_scale import AutomaticScales

NEVER = 1 << 62


class Rounds:
    def __init__(self, policy: SyncPolicy, label: Label | None) -> None:
        """With a `label`, that of the context is provisional."""
        context = self.context = policy.context
        self.policy, self._label = policy, label
        self.epoch = weakref.ref(context.job), context.job.comms.epoch
        settings = context.job.settings
        self.layout: BucketLayout | None = None
        self.buckets: list[Bucket] = []
        self.planned: list[Gradient] = []  # in the order of the used map
        self.bucket_of: dict[Gradient, Bucket] = {}
        self.flags: set[Flag] = set()  # for the next vote
        self.replay: Replay | None = None
        self._tuner: Tuner | None = None
        is_automatic = settings.gradient_scale == AUTO and not context.config.uses_bf16(settings)
        self._scales = AutomaticScales(context) if is_automatic and context.comm.size > 1 else None
        self._bits = AutomaticBits(context) if AutomaticBits.is_needed(context) else None
        is_watcher = context.comm.size > 1 and context.comm.index == 0
        self._watch = Fp16Watch(context.comm.size) if is_watcher else None
        self._early: list[Bucket] = []  # those that may leave during backward
        self._incomplete: list[Bucket] = []  # those that this pass may still send
        self._began: float | None = None
        self._ends: list[_core.Event] = []  # of the last round, in the streams that it was made on

    @property
    def gpus(self) -> list[int]:
        return self.layout.gpus if self.layout else []

    def order_streams(self) -> None:
        """Has the current streams wait for the last round."""
        for event in self._ends:
            event.order(cuda.current_stream)

    def wait_for_gpus(self) -> None:
        if self.layout:
            self.layout.wait_for_gpus()

    @property
    def running_replay(self) -> Replay | None:
        return self.replay if self.replay and self.replay.is_on else None

    @property
    def may_hold(self) -> bool:
        """Until they have planned, ranks may disagree on their place in the window."""
        return self.policy.holds or (self.policy.window > 1 and not self.layout)

    def begin_pass(self, sends: bool) -> None:
        replay, self._incomplete = self.running_replay, []
        if sends and not self.policy.holds:
            self._incomplete = replay.early if replay else self._early
            self._began = time.perf_counter()
        for bucket in self._incomplete:
            bucket.missing = len(bucket)

    def start_complete_buckets(self, pinned: Pinned, streams: Streams) -> int:
        """Returns how many more gradients have to arrive before another can be complete."""
        waiting: list[Bucket] = []
        is_ordered = self.running_replay
        for bucket in self._incomplete:
            if bucket.missing <= 0 and not (is_ordered and waiting):
                bucket.start_early(pinned, streams)
            if bucket.missing > 0 or (is_ordered and not bucket.batch):
                waiting.append(bucket)
        self._incomplete = waiting
        due = [each.missing for each in (waiting[:1] if is_ordered else waiting)]
        return min(due, default=0) or NEVER

    def recall(self, why: str, gradient: Gradient | None = None) -> None:
        """Calls off what is in flight of this gradient's bucket, or of all."""
        buckets = self.buckets if gradient is None else [self.bucket_of.get(gradient)]
        sent = [each for each in buckets if each and each.batch]
        engine = self.context.job.engine
        if sent and (replay := self.running_replay) and not engine.ending():
            replay.depart(why)
        handles = [each.algorithm.handle for each in sent if each.algorithm.handle]
        for handle in handles:
            handle.withdraw()
        for handle in handles:
            with contextlib.suppress(HorovodInternalError):  # the next vote tells of a failure
                handle.wait()
            if not handle.is_withdrawn():
                self.flags.add(Flag.RECALLED)
        for bucket in sent:
            bucket.forget()

    def vote(
        self,
        flags: set[Flag],
        numbers: tuple[int, ...],
        gradients: Sequence[Gradient],
        left_out: Collection[Gradient] | None,
    ) -> Vote:
        """`left_out` may be None if no planned gradient can be dirty."""
        context, used = self.context, bytearray()
        if context.job.settings.perf_check_steps or self._bits:
            self.wait_for_gpus()  # or a slow GPU's time would count as waiting for others
        if self._bits:
            self._bits.note_vote()
        if context.job.settings.residual_variables and not self.policy.holds:
            self._call_up_unused(gradients, Flag.STEP in flags)
        unplanned = gradients if len(gradients) != len(self.planned) else ()
        misfits = [each for each in unplanned if each not in self.bucket_of and each.is_dirty]
        for bucket in self.buckets:
            if bucket.batch or left_out is None:
                used += (b"\1" if bucket.batch else b"\0") * len(bucket)
                continue
            dirty = [each.is_dirty and each not in left_out for each in bucket.gradients]
            used += bytes(dirty)
            for member in itertools.compress(bucket.members, dirty):
                if not member.fits(member.gradient.grad):  # type: ignore[arg-type]
                    misfits.append(member.gradient)
        flags |= self.flags
        if misfits or not self.layout:
            flags.add(Flag.NEEDS_PLAN)
        if self.layout:  # until then it may differ, after a join
            flags.add(Flag.HOLDS if self.policy.holds else Flag.UPDATES)
        if context.is_beside_torch:
            numbers = context.job.engine.launch_digest(), *numbers[1:]
        mark = self.replay.sign(bytes(used), flags, misfits) if self.replay else 1
        rivals = self._label.count_rivals(self.epoch) if self._label else (0, 0)
        if not any(rivals):
            flags.add(Flag.HAS_NO_RIVAL)
        mark, numbers = self._label.proposed_number if self._label else mark, (*numbers, *rivals)
        if context.job.settings.replays:
            numbers = *numbers, self.replay.take_gpu_order() if self.replay else 0
        return Vote(context.comm, f"{context.label}.vote", flags, numbers, mark, bytes(used))

    def _call_up_unused(self, gradients: Sequence[Gradient], is_at_step: bool) -> None:
        """Gives a gradient of zero to each unused parameter for which something is waiting."""
        has_work = not is_at_step or any(each.is_dirty for each in gradients)
        for gradient in (each for each in gradients if each.status is OWN and each.grad is None):
            bucket, held = self.bucket_of.get(gradient), gradient.held.kept
            if held and held.tensor.shape == gradient.parameter.shape:
                like = held.tensor if held.tensor.is_sparse else gradient.parameter
                gradient.assign(torch.zeros_like(like, dtype=gradient.parameter.dtype))
            elif has_work and bucket and bucket.algorithm.is_due(gradient):
                gradient.assign(torch.zeros_like(gradient.parameter))

    def count(self, vote: Vote) -> bool:
        """Returns whether the ranks are at a point where a round can be made."""
        self.flags.discard(Flag.RECALLED)
        if Flag.HOLDS in vote and Flag.UPDATES in vote:
            self._fail(
                "under PERSEUS_ACCUMULATE_N_STEPS some ranks have called "
                "step() more often than others. Between updates each rank has its own gradients, "
                "so they must not decide whether to step"
            )
        if self.context.is_beside_torch and not vote.agrees_on(Number.POSITION):
            self._fail(
                "the ranks have sent their buckets in different orders. All of them must make "
                "the same backward passes through the same DDP models"
            )
        if self.replay:
            self.replay.count(vote)
        may_go_on = Flag.BACKWARD in vote and not vote.agrees_on(Number.POSITION)
        return vote.is_final or (is_one_optimizer(vote) and not may_go_on)

    def _fail(self, reason: str) -> NoReturn:
        self.context.job.engine.fail(f"{self.context.label}: {reason}")
        raise HorovodInternalError(
            f"{self.context.label}: {reason}", self.context.job.engine.fault()
        )

    def reduce(self, used: Sequence[Gradient], pinned: Pinned) -> list[Delivery]:
        """All ranks have voted for it, so no wait can be in vain, and no rank can back out."""
        try:
            return self._reduce(used, pinned)
        except HorovodInternalError:
            raise
        except BaseException as error:
            cause = f"{type(error).__name__} in the middle of a round of {self.context.label}"
            self.context.job.engine.fail(f"{cause}: {error}")
            raise

    def _reduce(self, used: Sequence[Gradient], pinned: Pinned) -> list[Delivery]:
        wanted = None if len(used) == len(self.planned) else set(used)
        queue: collections.deque[Bucket] = collections.deque()
        for bucket in self.buckets:
            if (handle := bucket.algorithm.handle) and handle.is_withdrawn():
                bucket.forget()
            members = bucket.members
            if wanted is not None:
                members = [each for each in members if each.gradient in wanted]
            if members:
                bucket.start(members, pinned)
                queue.append(bucket)
        deliveries: dict[type[BucketAlgorithm], list[Delivery]] = {}
        while queue:
            if (bucket := queue.popleft()).advance():
                queue.append(bucket)
            else:
                deliveries.setdefault(type(bucket.algorithm), []).append(bucket.finalize(pinned))
        for kind, each in deliveries.items():
            kind.end_round(self.context, [delivery.batch for delivery in each])
        engine = self.context.job.engine
        self._ends = [engine.record(gpu, cuda.current_stream(gpu)) for gpu in self.gpus]
        return list(itertools.chain(*deliveries.values()))

    def after_round(self) -> None:
        """All ranks call this when gradients have been sent. It may change the plan."""
        began, self._began = self._began, None
        self.context.step.rounds += 1
        if self._watch:
            self._watch.after_round(self.context.label)
        if self._scales:
            self._scales.measure(self.planned, [each.algorithm for each in self.buckets])
        if self._scales or self._bits or self._tuner:
            self.context.job.comms.arranged_without_some = True
        if self._bits:  # tuning waits, as the best buckets depend on the width
            assert self.layout
            self.context.step.wire_bits = self._bits.after_round(self.layout)
            self._follow_bits()
        elif tuner := self._tuner:
            self.wait_for_gpus()  # or it would time the host alone
            self._adopt(tuner.after_round(time.perf_counter() - (began or time.perf_counter())))
            self._tuner = None if tuner.is_over else tuner

    def _follow_bits(self) -> None:
        if self._bits and self.context.step.wire_bits:
            self._bits = None
            for bucket in self.buckets:
                bucket.algorithm.choose_options()

    def plan(self, gradients: Sequence[Gradient], vote: Vote) -> None:
        """All ranks call this, with nothing in flight."""
        context, settings = self.context, self.context.job.settings
        if self._label:
            context.label = self._label.text(next(filter(None, vote.marks)))
            self._label.numbered_in, self._label = self.epoch, None
        root, is_deterministic = negotiation.agree_on_progress(context)
        self._follow_bits()
        runs = negotiation.agree_on_members(context, gradients, root)
        if context.torch_group is None and any(x.gpu is not None for run in runs for x in run):
            gpus.set_up(context)
        self.layout, self._tuner = BucketLayout(self.policy, runs), None
        self.flags -= {Flag.NEEDS_PLAN, Flag.REORDERS}
        self._adopt(context.step.choice or Choice())
        if context.comm.size > 1 and settings.replays:
            self.replay = Replay(context, self.buckets, self.planned)
        # The results of PowerSGD and of the automatic scale depend on the buckets.
        is_fixed = is_deterministic or settings.replays or settings.power_sgd or not settings.tunes
        is_fixed = is_fixed or self._scales is not None or context.torch_group is not None
        if context.comm.size > 1 and context.step.choice is None and not is_fixed:
            tuner = Tuner(context, self.layout)
            self._tuner = None if tuner.is_over else tuner
        if context.comm.index == 0:
            line = f"{len(self.buckets)} buckets, of {self.layout.total_bytes} bytes in all"
            log.debug(f"perseus: {context.label} has {line}")
            config = context.config
            if "wire_bits" in settings.given and (config.wire is not None or config.compressor):
                line = f"PERSEUS_WIRE_BITS has no effect on {context.label}, which has compression="
                log.warning(f"perseus: {line}")

    def _adopt(self, choice: Choice) -> None:
        assert self.layout
        self.buckets = self.layout.buckets(choice)
        self._early = self.buckets
        if self.context.is_beside_torch and self.context.gpu_lanes:
            # Two NCCLs deadlock unless all ranks launch on them in one order, which a ticket lacks.
            for bucket in self.buckets:
                bucket.algorithm.is_in_order = bucket.members[0].is_on_first_gpus
            self._early = [each for each in self.buckets if each.algorithm.is_in_order]
        self.bucket_of = {m.gradient: bucket for bucket in self.buckets for m in bucket.members}
        self.planned = list(self.bucket_of)
        for algorithm in (each.algorithm for each in self.buckets):
            algorithm.watch = self._watch if algorithm.casts_to_fp16 else None
        if self._scales:
            self._scales.apply([each.algorithm for each in self.buckets])
