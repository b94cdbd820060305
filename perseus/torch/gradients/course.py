"""How far an optimizer has come. Unlike a plan, this outlasts joins and changes of parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import torch

from perseus.job.communicators import Communicator
from perseus.torch.gradients import loss_scale
from perseus.torch.gradients.carry import Amount, Carry
from perseus.torch.gradients.gradient import Choice, Gradient, Merge
from perseus.torch.ops import objects


@dataclasses.dataclass
class Progress:
    """The same on all ranks."""

    updates: int = 0
    held_steps: int = 0  # since the last update
    choice: Choice | None = None  # once tuning is over


class Course:
    def __init__(self) -> None:
        self.progress = Progress()
        self.window = 1  # steps for an update
        self.is_open = False  # a round has left proposals, or merged gradients, for the next step
        self.is_spoiled = False  # the last round's result was not finite
        self.known_scale: float | None = None
        self._proposals: set[Carry] = set()
        self._blanks: list[tuple[torch.Tensor, int]] = []  # with their versions

    @property
    def holds(self) -> bool:
        """The next step only adds to what is held."""
        return self.progress.held_steps + 1 < self.window

    @property
    def result_is_blank(self) -> bool:
        """The last round has left all gradients zero, and something waiting."""
        return bool(self._blanks)

    @property
    def loss_scale(self) -> float:
        return self.known_scale or loss_scale.in_force()

    def agree(self, label: str, comm: Communicator) -> bool:
        """Takes up the progress of the rank that has come furthest: others may have joined.

        Returns whether any rank wants results that do not depend on timing.
        """
        own = self.progress, torch.are_deterministic_algorithms_enabled()
        told = objects.allgather_object(own, f"{label}.progress", comm, skips_joined=True).values()
        self.progress = max(
            (progress for progress, _ in told),
            key=lambda each: (each.updates, each.held_steps, each.choice is not None),
        )
        return any(is_deterministic for _, is_deterministic in told)

    def propose(self, carry: Carry, amount: Amount | None) -> None:
        carry.propose(amount)
        self._proposals.add(carry)
        self.is_open = True

    def note_step(self, gradients: Sequence[Gradient]) -> None:
        """A step whose gradients were not finite leaves no trace, unless it changed the weights.

        Then the parts that were applied must not be applied again. Only finite ones are proposed.
        """
        updates = not self.holds
        if updates or not self.is_spoiled:
            for carry in self._proposals:
                carry.commit()
            self.progress.updates += updates
            self.progress.held_steps += 1
        if updates:
            self.progress.held_steps = 0
            for gradient in gradients if self.window > 1 else ():
                gradient.held.clear()
        self.is_spoiled = False

    def forget_step(self, gradients: Sequence[Gradient]) -> None:
        """The gradients have been used, or thrown away."""
        self.known_scale = None
        if self.is_open:
            self.is_open, self._blanks = False, []
            while self._proposals:
                self._proposals.pop().propose(None)
            for gradient in gradients:
                gradient.merge = Merge.NOT_YET

    def forget_step_if_zeroed(self, gradients: Sequence[Gradient]) -> None:
        """A model's `zero_grad()`, unlike an optimizer's, does not tell us."""
        if self._were_zeroed(gradients):
            self.forget_step(gradients)

    def forget_dropped(self, gradients: Sequence[Gradient]) -> None:
        """Before an update. A gradient that the program has thrown away must not come later."""
        waiting = [each for each in gradients if each.rest.proposed] if self.is_open else []
        were_zeroed = bool(waiting) and self._were_zeroed(gradients)
        for gradient in waiting:
            if were_zeroed or gradient.parameter.grad is None:
                gradient.rest.propose(None)

    def note_results(self, gradients: Sequence[Gradient]) -> None:
        """After a round. What it sent may be all zeros while what waits is not."""
        is_blank = self.is_open and are_zero(_grads(gradients))
        self._blanks = [(grad, grad._version) for grad in _grads(gradients)] if is_blank else []

    def _were_zeroed(self, gradients: Sequence[Gradient]) -> bool:
        if self._blanks:
            versions = {id(grad): grad._version for grad in _grads(gradients)}
            if any(versions.get(id(grad)) == version for grad, version in self._blanks):
                return False
        return are_zero(_grads(gradients))


def _grads(gradients: Iterable[Gradient]) -> Iterator[torch.Tensor]:
    return (each.parameter.grad for each in gradients if each.parameter.grad is not None)


def are_zero(grads: Iterable[torch.Tensor]) -> bool:
    """From the smallest, which mostly settles it."""
    grads = sorted(grads, key=torch.Tensor.numel)
    return not any((grad._values() if grad.is_sparse else grad).any() for grad in grads)
