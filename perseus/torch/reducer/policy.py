"""The interface of a sync policy, which says when ranks communicate, and what."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Optional

import torch

from perseus.errors import SettingsError
from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job
from perseus.settings import Settings
from perseus.torch.reducer.algorithm import ALGORITHMS
from perseus.torch.reducer.config import ReducerConfig
from perseus.torch.reducer.gradient import Gradient
from perseus.torch.reducer.step_state import Context

Grads = list[Optional[torch.Tensor]]


class SyncPolicy:
    """This one reduces the gradients of every step, and every step updates the weights."""

    name = "every step"
    reduces_gradients = True  # or else they stay local, and `updating` combines the weights
    window = 1  # steps for an update; all but the last only `hold`
    replicas_agree = True  # the ranks' weights are equal after this update

    def __init__(self, context: Context) -> None:
        self.context = context

    @classmethod
    def accepts(cls, settings: Settings, config: ReducerConfig) -> bool:
        return config.policy == cls.name

    @classmethod
    def conflict(cls, settings: Settings, config: ReducerConfig) -> str | None:
        """Why this policy, if it is asked for, cannot go with the other settings."""
        return None

    @classmethod
    def is_idle(cls, job: Job, comm: Communicator) -> bool:
        """Whether it comes to the usual policy among these ranks."""
        return False

    @classmethod
    def comm_for_gradients(cls, job: Job, comm: Communicator) -> Communicator:
        return comm

    @property
    def holds(self) -> bool:
        return self.context.step.held_steps + 1 < self.window

    def hold(self, gradients: Sequence[Gradient]) -> tuple[set[int], set[int]]:
        """Proposes each `held`. Returns which are not finite on this rank, and on any."""
        raise NotImplementedError

    def prepare(self, gradients: Sequence[Gradient], grads: Grads) -> Grads:
        """What this rank sends. It must leave `grads` as they are."""
        return grads

    def updating(self, gradients: Sequence[Gradient]) -> contextlib.AbstractContextManager[None]:
        """Around the optimizer's step."""
        return contextlib.nullcontext()

    def begin_pass(self) -> None:
        pass

    def before_step(self, gradients: Sequence[Gradient]) -> None:
        """The optimizer is about to change the weights."""

    def after_step(self, gradients: Sequence[Gradient]) -> None:
        pass

    def after_skip(self, gradients: Sequence[Gradient]) -> None:
        """A GradScaler or the NaN check may have kept the last pass from its step."""

    def synchronize_weights(self, gradients: Sequence[Gradient]) -> None:
        """All ranks call this. Afterwards they have the same weights."""


POLICIES: list[type[SyncPolicy]] = []


def register(policy: type[SyncPolicy]) -> None:
    """Of the policies that accept an optimizer, the last one to be registered gets it."""
    POLICIES.append(policy)


def choose(settings: Settings, config: ReducerConfig) -> type[SyncPolicy]:
    """Raises SettingsError if a variable asks for what this reducer cannot do."""
    policy = next((each for each in POLICIES[::-1] if each.accepts(settings, config)), SyncPolicy)
    conflicts = (each.conflict(settings, config) for each in ALGORITHMS)
    if conflict := policy.conflict(settings, config) or next(filter(None, conflicts), None):
        raise SettingsError(conflict)
    return policy


def choose_among(job: Job, comm: Communicator, config: ReducerConfig) -> type[SyncPolicy]:
    policy = choose(job.settings, config)
    return SyncPolicy if policy.is_idle(job, comm) else policy
