"""What a reducer keeps from step to step. Unlike a plan, it outlasts joins and new parameters."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NamedTuple

import torch

from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job
from perseus.torch.reducer import loss_scale
from perseus.torch.reducer.config import Choice, ReducerConfig
from perseus.torch.reducer.gradient import OWN, Gradient
from perseus.torch.reducer.outer_state import OuterState
from perseus.torch.reducer.residual import Amount, Residual


@dataclasses.dataclass
class Progress:
    """It is the same on all ranks that reduce gradients together."""

    updates: int = 0
    held_steps: int = 0  # since the last update
    rounds: int = 0
    choice: Choice | None = None  # once tuning is over
    wire_bits: int | None = None  # once PERSEUS_WIRE_BITS=auto has chosen
    peaks: dict[str, float] = dataclasses.field(default_factory=dict)  # see AutomaticScales


class StepState(Progress):
    def __init__(self) -> None:
        super().__init__()
        self.order: list[str] = []  # of the gradients, for the next plan; from a checkpoint
        self.warm_starts: dict[str, Residual] = collections.defaultdict(Residual)  # of PowerSGD
        self.outer = OuterState()
        self.known_scale: float | None = None
        self._proposals: dict[Residual, Gradient | None] = {}

    def progress(self) -> Progress:
        values = {each.name: getattr(self, each.name) for each in dataclasses.fields(Progress)}
        return Progress(**{**values, "peaks": dict(self.peaks)})

    def adopt(self, progress: Progress) -> None:
        vars(self).update(vars(progress), peaks=dict(progress.peaks))

    def leave_job(self) -> None:
        """The next one may have other hosts and settings."""
        self.adopt(Progress(self.updates, self.held_steps, self.rounds))
        self.warm_starts.clear()
        self.outer.exchanges.clear()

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


class OptimizerState(NamedTuple):
    groups: list[dict[str, Any]]
    stores: list[MutableMapping[torch.Tensor, Any]]  # by parameter, what all ranks have alike
    masters: Sequence[Callable[[torch.Tensor], torch.Tensor | None]] = ()  # of a parameter

    def exact_weight(self, parameter: torch.Tensor) -> torch.Tensor:
        found = (each for master_of in self.masters if (each := master_of(parameter)) is not None)
        return next(found, parameter.detach())


@dataclasses.dataclass
class Context:
    """Whose gradients are reduced, and among whom. `label` begins each operation's name."""

    job: Job
    comm: Communicator
    label: str
    config: ReducerConfig
    step: StepState
    everyone: Communicator  # `comm`, unless the policy has each host reduce its own gradients
    get_state: Callable[[], OptimizerState]
    # The job serves only DDP models, whose ranks all run one program, beside torch's own group.
    is_beside_torch: bool = False
    gpu_lanes: int = 0  # of NCCL among the ranks' first GPUs, once set up; 0 through the host
    torch_group: Callable[[], Any] | None = None  # if that reduces the buckets; a weak reference

    @property
    def has_local_steps(self) -> bool:
        return self.comm is not self.everyone

    def among_everyone(self, label: str) -> Context:
        return dataclasses.replace(self, comm=self.everyone, label=label)
