"""What a reducer keeps from step to step. Unlike a plan, it outlasts joins and new parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job
from perseus.torch.reducer import loss_scale
from perseus.torch.reducer.config import Choice, ReducerConfig
from perseus.torch.reducer.gradient import OWN, Gradient
from perseus.torch.reducer.residual import Amount, Residual


class StepState:
    def __init__(self) -> None:
        # These three are the same on all ranks.
        self.updates = 0
        self.held_steps = 0  # since the last update
        self.choice: Choice | None = None  # once tuning is over
        self.known_scale: float | None = None
        self._proposals: dict[Residual, Gradient | None] = {}

    @property
    def loss_scale(self) -> float:
        return self.known_scale or loss_scale.in_force()

    def propose(self, residual: Residual, amount: Amount | None, of: Gradient | None) -> None:
        """The step will keep it, unless that gradient is thrown away first."""
        residual.propose(amount)
        self._proposals[residual] = of

    def commit(self, updates: bool) -> None:
        for residual, gradient in self._proposals.items():
            if gradient is None or gradient.status is not OWN:
                residual.commit()
        self.updates += updates
        self.held_steps = 0 if updates else self.held_steps + 1

    def drop_proposals(self) -> None:
        while self._proposals:
            self._proposals.popitem()[0].propose(None)


@dataclasses.dataclass
class Context:
    """Whose gradients are reduced, and among whom. `label` begins each operation's name."""

    job: Job
    comm: Communicator
    label: str
    config: ReducerConfig
    step: StepState
    # The job serves only DDP models, whose ranks all run one program, beside torch's own group.
    is_beside_torch: bool = False
    gpu_lanes: int = 0  # of NCCL among the ranks' first GPUs, once set up; 0 through the host
    torch_group: Callable[[], Any] | None = None  # if that reduces the buckets; a weak reference
