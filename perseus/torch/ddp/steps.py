"""Tells a DDP model's reducer of its steps.

Its optimizers are plain ones, so this goes by torch's hooks for all optimizers. With none, a change
of the weights between two passes shows a step.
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
from perseus.settings import Settings
from perseus.torch.compat import autograd, dynamo, grad_access
from perseus.torch.ops import checksum, collectives
from perseus.torch.ops.options import MAXIMUM
from perseus.torch.optim import extensions, fused_step, grad_scaling
from perseus.torch.optim.extensions import Order
from perseus.torch.reducer import nan_check
from perseus.torch.reducer.config import ReducerConfig
from perseus.torch.reducer.gradient import Gradient, are_zero, is_finite
from perseus.torch.reducer.reducer import Reducer
from perseus.torch.reducer.rounds import Rounds
from perseus.torch.reducer.step_state import OptimizerState

_all_steps: weakref.WeakSet[Steps] = weakref.WeakSet()
_stepping: list[int] = []  # by id, the optimizers that are in `step()`, outermost first
_for_others: list[Callable[[Any], None]] = []


class Steps:
    def __init__(self, gradients: list[Gradient], chosen: Settings) -> None:
        self.reducer = Reducer(ReducerConfig(), self._get_state, is_lockstep=True)
        self.reducer.track(gradients)
        self.reducer.watched.update((id(each.parameter), each) for each in gradients)
        self.fuses, self._has_residuals = chosen.fused_optimizer, bool(chosen.residual_variables)
        self._awaits_step = self._holds = self._is_under_join = False
        self._hidden: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._weights: int | None = None  # their checksum, until an optimizer shows up
        self._backward: object = None
        self._delivered: set[Gradient] = set()  # since the last round
        self._hooks = [
            autograd.ParameterHook(each.parameter, functools.partial(self._before_addition, each))
            for each in (gradients if self._has_residuals else ())
        ]
        if self._has_residuals:
            autograd.install()
            grad_scaling.follow()
        if chosen.local_steps:
            grad_scaling.install()
        _watch_optimizers()
        _all_steps.add(self)

    def release(self) -> None:
        _all_steps.discard(self)
        while self._hooks:
            self._hooks.pop().remove()
        if self.reducer.state is not self.reducer.state.IN_PASS:
            grad_access.unwatch(self.reducer.on_access)

    def _get_state(self) -> OptimizerState:
        optimizers = list(self._optimizers)
        own = [store for x in optimizers for each in extensions.of(x) for store in each.state()]
        masters = [each.master_of for x in optimizers for each in extensions.of(x)]
        groups = [group for each in optimizers for group in each.param_groups]
        return OptimizerState(groups, [*(each.state for each in optimizers), *own], masters)

    @property
    def _is_open(self) -> bool:
        """There has been a round of this rank's own since the last step."""
        return self._awaits_step and not self.reducer.replicas.has_joined

    def _before_addition(self, gradient: Gradient, _: Any) -> None:
        backward = autograd.current()
        if not (backward and backward.accumulates):
            return
        self._delivered.add(gradient)
        if self._is_open:
            with self.reducer.exclusive():
                if backward is not self._backward:
                    self._backward = backward
                    self._look_for_step_by_hand()
                    self.reducer.review()
                self.reducer.before_addition(gradient, None)

    def _sum_weights(self) -> int:
        return checksum.of(each.parameter.detach() for each in self.reducer.gradients)

    def _look_for_step_by_hand(self) -> None:
        before, self._weights = self._weights, None
        if before is None or before == self._sum_weights():
            return
        if self._has_local_steps:
            raise SettingsError(
                "PERSEUS_LOCAL_STEPS needs a torch.optim optimizer on the DDP model's own "
                "parameters: their values have changed with no step of one"
            )
        if self._holds:
            raise SettingsError(
                "PERSEUS_ACCUMULATE_N_STEPS needs a torch.optim optimizer on the DDP model's own "
                "parameters: their values have changed in a step that should only have held"
            )
        suspects = [each for each in self.reducer.gradients if each.culprits is not None]
        bad = {g.name: g.culprits or set() for g in suspects if not is_finite(g.parameter.detach())}
        self._end_step(is_skipped=False)
        nan_check.raise_if_any(bad if self._checks_nan else {})

    @property
    def _has_local_steps(self) -> bool:
        rounds = self.reducer.rounds
        return bool(rounds and rounds.context.has_local_steps)

    @property
    def _checks_nan(self) -> bool:
        return bool(self.reducer.rounds and self.reducer.rounds.context.job.settings.nan_check)

    def begin_round(self, rounds: Rounds, stands_in: bool, is_under_join: bool) -> None:
        replicas, self._is_under_join = self.reducer.replicas, is_under_join
        if self._is_open and not stands_in:
            self._look_for_step_by_hand()
            if self._awaits_step and not self._optimizers:
                replicas.note_step()
        if is_under_join and self._has_local_steps:
            raise SettingsError(
                "PERSEUS_LOCAL_STEPS cannot go with DDP's join, under which the hosts meet in each "
                "pass. Give all hosts equally many steps"
            )
        if is_under_join and self._has_residuals:
            self._catch_up(rounds)
        if replicas.has_joined and not stands_in:
            self._end_step(is_skipped=True)
        replicas.has_joined = stands_in

    def _catch_up(self, rounds: Rounds) -> None:
        """A rank that has joined makes no steps, and learns of the others' here."""
        step, name = self.reducer.step, f"{rounds.context.label}.steps"
        own = step.updates * rounds.policy.window + step.held_steps
        most = torch.tensor([own], device="cpu")
        collectives.allreduce(most, name, MAXIMUM, True, True, rounds.context.comm)
        if int(most) != own:
            self._end_step(is_skipped=False)

    def end_round(self, ddp: Any, rounds: Rounds) -> None:
        self._awaits_step, self._holds, self._backward = True, rounds.policy.holds, None
        may_skip_some = ddp is not None and (ddp.find_unused_parameters or ddp.static_graph)
        if self._has_residuals and may_skip_some and self._is_open and not self._holds:
            self._hand_over_unused(ddp.gradient_as_bucket_view)
        self._delivered.clear()
        if self._is_open and not self._optimizers:
            is_spoiled = any(each.culprits is not None for each in self.reducer.gradients)
            is_watched = self._has_residuals or self._has_local_steps or is_spoiled
            self._weights = self._sum_weights() if is_watched else None

    def _hand_over_unused(self, as_view: bool) -> None:
        """DDP ignores the result for a parameter that no rank has used, but it may be due now."""
        for gradient in self.reducer.gradients:
            result = gradient.view
            if gradient not in self._delivered and result is not None and not are_zero([result]):
                grad_access.put(gradient.parameter, result.detach() if as_view else result.clone())

    def after_scaler(self, optimizer: Any) -> None:
        self._note_optimizer(optimizer)
        with self.reducer.exclusive():
            self.reducer.after_skip()

    def _note_optimizer(self, optimizer: Any) -> None:
        if not self._optimizers:  # passes have counted as steps so far
            self.reducer.replicas.make_due()
        self._optimizers[optimizer], self._weights = None, None

    def before_update(self, optimizer: Any) -> None:
        self._note_optimizer(optimizer)
        with self.reducer.exclusive():
            self.reducer.before_step(lambda: extensions.is_skipped(optimizer))
        # A hook cannot call a step off, but an optimizer leaves a parameter with no gradient alone.
        for gradient in self.reducer.gradients if self._holds else ():
            if gradient.grad is not None:
                self._hidden.append((gradient.parameter, gradient.grad))
                gradient.assign(None)

    def after_step(self, optimizer: Any, parameter_ids: set[int]) -> None:
        self._note_optimizer(optimizer)
        while self._hidden:
            grad_access.put(*self._hidden.pop())
        if self._is_open:
            # Or else the weights may not be final yet, and are compared in the next pass.
            is_final = not _stepping and parameter_ids.issuperset(self.reducer.watched)
            with self.reducer.exclusive():
                is_skipped = self.reducer.minds_skips and extensions.is_skipped(optimizer)
                self._end_step(is_skipped, is_final and not self._is_under_join)

    def _end_step(self, is_skipped: bool, may_communicate: bool = False) -> None:
        self._awaits_step, self._weights = False, None
        self.reducer.after_step(is_skipped, may_communicate)


def _steps_of(optimizer: Any) -> tuple[list[Steps], set[int]]:
    ids = set(map(id, extensions.parameters_of(optimizer))) if _all_steps else set()
    return [each for each in list(_all_steps) if not ids.isdisjoint(each.reducer.watched)], ids


def _note_exit(optimizer: Any) -> None:
    if id(optimizer) in _stepping:
        del _stepping[_stepping.index(id(optimizer)) :]


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    all_steps, closure = _steps_of(optimizer)[0], extensions.closure_in(args, kwargs)
    is_reduced = all_steps or not _for_others or extensions.of(optimizer).has(Order.DISTRIBUTION)
    listeners = [] if is_reduced else _for_others
    if not (all_steps or listeners):
        return None
    if any(steps.fuses for steps in all_steps):
        fused_step.choose(optimizer, True)

    def prepare() -> None:
        for steps in all_steps:
            steps.before_update(optimizer)
        for listener in listeners:
            listener(optimizer)

    def evaluate() -> Any:
        loss = closure()
        prepare()
        return loss

    _note_exit(optimizer)  # from a step that has raised
    if all_steps:
        _stepping.append(id(optimizer))
    if not callable(closure):
        return prepare()
    if args[1:]:
        return (args[0], evaluate, *args[2:]), kwargs
    return args, {**kwargs, "closure": evaluate}


def _after_step(optimizer: Any, *_: Any) -> None:
    _note_exit(optimizer)
    all_steps, ids = _steps_of(optimizer)
    for steps in all_steps:
        steps.after_step(optimizer, ids)


def _after_scaler(optimizer: Any) -> None:
    for steps in _steps_of(optimizer)[0]:
        steps.after_scaler(optimizer)


def watch_other_optimizers(listener: Callable[[Any], None]) -> None:
    """It gets each optimizer whose gradients are no reducer's, before the update."""
    _for_others.append(listener)
    _watch_optimizers()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(dynamo.untraced(_before_step))
    register_optimizer_step_post_hook(dynamo.untraced(_after_step))
    grad_scaling.step_listeners.append(_after_scaler)
