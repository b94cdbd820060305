"""What the NaN check, and gradients that are carried over, need to know of a DDP model's steps.

Its optimizers are plain ones, so torch's hooks for all optimizers tell of their steps.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from perseus.errors import SettingsError
from perseus.job.communicators import Communicator
from perseus.settings import Settings
from perseus.torch.ddp.shadows import Shadows
from perseus.torch.gradients import accumulation, fusing, loose, loss_scale, nan_check
from perseus.torch.gradients.arrivals import adds_to_grad
from perseus.torch.gradients.course import Course, are_zero
from perseus.torch.gradients.gradient import Gradient, Merge
from perseus.torch.gradients.rounds import Rounds
from perseus.torch.gradients.updates import is_told_to_skip
from perseus.torch.ops import collectives
from perseus.torch.ops.options import MAXIMUM

_all_steps: weakref.WeakSet[Steps] = weakref.WeakSet()


class Steps:
    def __init__(self, shadows: Shadows, course: Course, chosen: Settings) -> None:
        carries, self.fuses = bool(chosen.carrying), chosen.fused_optimizer
        self._gradients, self._course, self._carries = shadows.gradients, course, carries
        self._pairs = list(zip(shadows.parameters, shadows.gradients))
        self._ids = set(map(id, shadows.parameters))
        self._culprits: dict[str, set[int]] = {}  # by parameter, if the last result is not finite
        self._awaits_step = False
        self._stood_in = False  # in the last round, under `join`
        self._holds = False
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._has_optimizer = False
        self._weights: torch.Tensor | None = None  # their sums, until an optimizer shows up
        self._pass = -1
        self._delivered: set[Gradient] = set()  # since the last round
        self._hooks = [self._hook(*pair) for pair in self._pairs] if carries else []
        if carries:
            loss_scale.follow_grad_scaler()
        _watch_optimizers()
        _all_steps.add(self)

    def _hook(self, parameter: torch.Tensor, gradient: Gradient) -> Any:
        hook = functools.partial(self._before_addition, parameter, gradient)
        return parameter.register_hook(torch.utils.hooks.unserializable_hook(hook))

    def release(self) -> None:
        _all_steps.discard(self)
        while self._hooks:
            self._hooks.pop().remove()

    def _before_addition(self, parameter: torch.Tensor, gradient: Gradient, _: Any) -> None:
        self._delivered.add(gradient)
        if not self._awaits_step or self._stood_in:
            return
        self._begin_pass()
        if parameter.grad is None:
            gradient.rest.propose(None)
        if gradient.merge is not Merge.NOT_YET and adds_to_grad():
            accumulation.reopen(gradient, parameter.grad, self._course)

    def _begin_pass(self) -> None:
        """No optimizer has stepped since the last round. It counts if its gradients still stand."""
        earlier, self._pass = self._pass, torch._C._current_graph_task_id()
        if earlier == self._pass:
            return
        if self._weights is not None and not torch.equal(self._weights, self._sum_weights()):
            return self._note_step_by_hand()
        grads = [parameter.grad for parameter, _ in self._pairs if parameter.grad is not None]
        if self._carries and are_zero(grads) and not (grads and self._course.result_is_blank):
            self._end_step(counts=False)

    def _sum_weights(self) -> torch.Tensor:
        sums = [parameter.detach().abs().sum(dtype=torch.float64) for parameter, _ in self._pairs]
        return torch.stack(sums).nan_to_num(-1.0)

    def _note_step_by_hand(self) -> None:
        if self._holds:
            raise SettingsError(
                "PERSEUS_ACCUMULATE_N_STEPS needs a torch.optim optimizer on the DDP model's own "
                "parameters: their values have changed in a step that should only have held"
            )
        self._raise_if_any(lambda parameter: parameter.detach())
        self._end_step(counts=True)

    def begin_round(
        self, stands_in: bool, comm_under_join: Communicator | None, label: str
    ) -> None:
        if self._awaits_step and not (stands_in or self._stood_in):
            self._begin_pass()
        if comm_under_join and self._carries:
            self._catch_up(comm_under_join, label)
        if self._stood_in and not stands_in:
            self._end_step(counts=False)
        self._stood_in = stands_in
        self._course.known_scale = loss_scale.in_force()

    def _catch_up(self, comm: Communicator, label: str) -> None:
        """A rank that has joined makes no steps, and learns of the others' here."""
        own = self._course.progress.updates * self._course.window + self._course.progress.held_steps
        most = torch.tensor([own], device="cpu")
        collectives.allreduce(most, f"{label}.steps", MAXIMUM, in_place=True, wait=True, comm=comm)
        if int(most) != own:
            self._end_step(counts=True)

    def end_round(self, ddp: Any, rounds: Rounds, label: str) -> None:
        self._awaits_step, self._holds = True, self._course.holds
        if rounds.job.settings.nan_check:
            self._find_culprits(rounds, label)
        may_skip_some = ddp is not None and (ddp.find_unused_parameters or ddp.static_graph)
        if self._carries and may_skip_some and not (self._holds or self._stood_in):
            self._hand_over_unused(ddp.gradient_as_bucket_view)
        self._delivered.clear()
        watches = (self._carries or self._culprits) and not (self._has_optimizer or self._stood_in)
        self._weights = self._sum_weights() if watches else None

    def _hand_over_unused(self, as_view: bool) -> None:
        """DDP ignores the result for a parameter that no rank has used, but it may be due now."""
        for parameter, gradient in self._pairs:
            result = gradient.parameter.grad
            if gradient not in self._delivered and result is not None and not are_zero([result]):
                parameter.grad = result.detach() if as_view else result.clone()

    def _find_culprits(self, rounds: Rounds, label: str) -> None:
        """Now, since only some ranks may go on to a step."""
        bad = [gradient for gradient in self._gradients if not gradient.result_is_finite]
        own = [gradient.name for gradient in bad if not gradient.own_is_finite]
        by_rank = nan_check.gather_culprits(label, own, rounds.comm) if bad else {}
        earlier, self._culprits = self._culprits, {}
        for name in (gradient.name for gradient in bad):
            ranks = {
                rounds.job.rendezvous.shown(r) for r, names in by_rank.items() if name in names
            }
            # An earlier pass of this step has spread it to all.
            has_spread = name in earlier and len(ranks) == rounds.comm.size
            self._culprits[name] = earlier[name] if has_spread else ranks

    def _raise_if_any(self, tensor_of: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
        """The program may have mended or dropped a gradient since."""
        culprits, self._culprits = self._culprits, {}
        suspects = [(g.name, tensor_of(each)) for each, g in self._pairs if g.name in culprits]
        bad = [name for name, each in suspects if each is not None and not loose.is_finite(each)]
        if bad:
            ranks = sorted(set().union(*culprits.values()))
            by_rank = {rank: {name for name in bad if rank in culprits[name]} for rank in ranks}
            nan_check.raise_naming(bad, by_rank)

    def serves(self, parameters: list[torch.Tensor]) -> bool:
        return not self._ids.isdisjoint(map(id, parameters))

    def before_update(self, optimizer: Any) -> None:
        if not is_told_to_skip(optimizer) and self._culprits:
            self._raise_if_any(lambda parameter: parameter.grad)
        # A hook cannot call a step off, but an optimizer leaves a parameter with no gradient alone.
        for parameter, _ in self._pairs if self._holds else ():
            if parameter.grad is not None:
                self._hidden.append((parameter, parameter.grad))
                parameter.grad = None

    def after_step(self, optimizer: Any) -> None:
        self._has_optimizer = True
        while self._hidden:
            parameter, grad = self._hidden.pop()
            parameter.grad = grad
        if self._awaits_step and not self._stood_in:
            self._end_step(counts=self._carries and not is_told_to_skip(optimizer))

    def _end_step(self, counts: bool) -> None:
        if counts:
            self._course.note_step(self._gradients)
        self._course.forget_step(self._gradients)
        self._awaits_step, self._weights, self._culprits = False, None, {}


def _steps_of(optimizer: Any) -> list[Steps]:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    return [steps for steps in list(_all_steps) if steps.serves(parameters)]


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`args` begins with the optimizer."""
    all_steps = _steps_of(optimizer)
    if any(steps.fuses for steps in all_steps):
        fusing.choose(optimizer, True)
    closure = args[1] if args[1:] else kwargs.get("closure")

    def prepare() -> None:
        for steps in all_steps:
            steps.before_update(optimizer)

    def evaluate() -> Any:
        loss = closure()  # type: ignore[misc]
        prepare()
        return loss

    if not (all_steps and callable(closure)):
        return prepare()
    if args[1:]:
        return (args[0], evaluate, *args[2:]), kwargs
    return args, {**kwargs, "closure": evaluate}


def _after_step(optimizer: Any, *_: Any) -> None:
    for steps in _steps_of(optimizer):
        steps.after_step(optimizer)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(torch._disable_dynamo(_before_step))
    register_optimizer_step_post_hook(torch._disable_dynamo(_after_step))
