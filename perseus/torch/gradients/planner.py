"""The plan in force, and all that changes it. That happens only between rounds, on all ranks."""

from __future__ import annotations

from collections.abc import Sequence

from perseus.job import summary
from perseus.settings import AUTO, LogLevel
from perseus.torch.gradients import accumulation
from perseus.torch.gradients.bucket import Origin
from perseus.torch.gradients.census import agree_on_layout
from perseus.torch.gradients.gradient import Choice, Gradient
from perseus.torch.gradients.layout import Layout, Plan
from perseus.torch.gradients.replay import Replay
from perseus.torch.gradients.tuning import Tuner
from perseus.torch.gradients.wire_scale import AutomaticScales


class Planner:
    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._layout = Layout(origin, (), [])
        self._tried: dict[Choice, Plan] = {}
        self._tuner: Tuner | None = None
        settings = origin.job.settings
        is_automatic = settings.gradient_scale == AUTO and not origin.method.uses_bf16(settings)
        self._scales = AutomaticScales(origin) if is_automatic and origin.comm.size > 1 else None
        self.plan = Plan()
        self.planned: list[Gradient] = []
        self.replay: Replay | None = None

    @property
    def running_replay(self) -> Replay | None:
        return self.replay if self.replay and self.replay.is_on else None

    def plan_anew(self, gradients: Sequence[Gradient]) -> set[Gradient]:
        """All ranks call this together. Returns the gradients that are fresh on any rank."""
        origin, settings = self._origin, self._origin.job.settings
        is_deterministic = origin.course.agree(origin.label, origin.comm)
        accumulation.recall_unused(gradients, origin.course)
        self._layout, fresh = agree_on_layout(origin, gradients)
        self._tried, self._tuner = {}, None
        choice = origin.course.progress.choice
        self._adopt(choice or Choice())
        if origin.comm.size > 1 and settings.replays:
            self.replay = Replay(origin, self.plan)
        # PowerSGD's result depends on the buckets, and its few bytes leave nothing to tune.
        is_fixed = is_deterministic or settings.replays or settings.power_sgd or not settings.tunes
        if origin.comm.size > 1 and choice is None and not is_fixed:
            self._tuner = Tuner(origin, self._layout)
        if origin.comm.index == 0:
            line = (
                f"perseus: {origin.label} has {len(self.plan.buckets)} buckets, "
                f"of {self._layout.total_bytes} bytes in all"
            )
            summary.say(settings, line, LogLevel.DEBUG)
        return fresh

    def _adopt(self, choice: Choice) -> None:
        if choice not in self._tried:
            self._tried[choice] = self._layout.plan_for(choice)
        self.plan = self._tried[choice]
        self.planned = self.plan.gradients()
        for bucket in self.plan.buckets:
            for member in bucket.members:
                member.gradient.bucket = bucket
        if self._scales:
            self._scales.apply(self.plan.buckets)

    def adjust_scales(self) -> None:
        """All ranks call this after they have sent gradients."""
        if self._scales:
            self._scales.measure(self.planned, self.plan.buckets)
            self._scales.apply(self.plan.buckets)
            self._origin.job.comms.arranged_without_some = True

    def after_round(self, seconds: float) -> None:
        if self._tuner and not self._tuner.is_over:
            self._adopt(self._tuner.after_round(seconds))
            self._origin.job.comms.arranged_without_some = True
            if self._tuner.is_over:
                self._tried = {}
