"""PERSEUS_LOCAL_STEPS: each host trains by itself, and the hosts pool their changes now and then.

The weights are cut into fragments, which take turns. A fragment's changes travel during the next
steps, and are applied after a fixed number of those, so that no clock decides a result.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch

from perseus._core import ReduceOp
from perseus.errors import SettingsError
from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job
from perseus.settings import Settings, variable_of
from perseus.torch.ops import checksum, objects
from perseus.torch.reducer import noise
from perseus.torch.reducer.config import ReducerConfig
from perseus.torch.reducer.gradient import Gradient
from perseus.torch.reducer.outer_state import Exchange, OuterState
from perseus.torch.reducer.policy import SyncPolicy
from perseus.torch.reducer.replicas import OptimizerState, Replicas
from perseus.torch.reducer.step_state import Context
from perseus.torch.reducer.vote import Vote
from perseus.torch.sync import outer_step
from perseus.torch.sync.outer_step import Weights

_VARIABLE = variable_of("local_steps")
_MOST_FRAGMENTS = 8
_SMALLEST_FRAGMENT = 1 << 20  # a smaller model crosses in about a round trip, and does not overlap
_DELAYS_IN_A_CYCLE = 4


class LocalSteps(SyncPolicy):
    name = "local steps"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.reduces_gradients = context.comm.size > 1
        self._by_weight: dict[torch.Tensor, torch.Tensor] = {}  # the momentum, during a repair
        self._replicas = Replicas(functools.partial(OptimizerState, [], [self._by_weight]))
        self._has_agreed = False
        self._is_open = self._was_skipped = False  # the step of the last backward pass
        self._averaged: int | None = None  # the weights' checksum, until the next step

    @classmethod
    def accepts(cls, settings: Settings, config: ReducerConfig) -> bool:
        return settings.local_steps > 0

    @classmethod
    def is_idle(cls, job: Job, comm: Communicator) -> bool:
        return job.placement.count_hosts(comm.ranks) == 1

    @classmethod
    def conflict(cls, settings: Settings, config: ReducerConfig) -> str | None:
        if config.policy or config.op != ReduceOp.SUM or not config.average:
            return f"{_VARIABLE} needs op=Average"
        if config.compressor:
            return f"{_VARIABLE} cannot go with a compressor of your own, which is for gradients"
        return None

    @classmethod
    def comm_for_gradients(cls, job: Job, comm: Communicator) -> Communicator:
        hosts = {job.placement.host_of_rank[rank] for rank in comm.ranks}
        if sum(host in hosts for host in job.placement.host_of_rank) != comm.size:
            raise SettingsError(
                f"{_VARIABLE} needs all ranks of a host or none, and these gradients are reduced "
                f"over the ranks {list(comm.ranks)}"
            )
        assert job.comms.host
        return job.comms.host

    @property
    def _state(self) -> OuterState:
        return self.context.step.outer

    def _weights(self, gradients: Sequence[Gradient]) -> dict[str, torch.Tensor]:
        """Those that have ever been trainable."""
        trained = (
            g for g in gradients if g.parameter.requires_grad or g.name in self._state.shared
        )
        return {g.name: g.parameter.detach() for g in sorted(trained, key=lambda g: g.name)}

    def _name(self, weights: Weights, what: str) -> str:
        """The context's label may differ among hosts."""
        shapes = noise.of(str([(key, each.shape) for key, each in weights.items()]))
        return f"local steps of {next(iter(weights), 'nothing')} ({shapes % 2**16:04x}).{what}"

    def begin_pass(self) -> None:
        self._is_open, self._was_skipped = True, False

    def before_step(self, gradients: Sequence[Gradient]) -> None:
        """The first weights, and any that the program has put in place, are taken as shared."""
        if not self._has_agreed:
            self._agree(self._weights(gradients))
        state, averaged, self._averaged = self._state, self._averaged, None
        if averaged is not None and averaged != checksum.of(self._weights(gradients).values()):
            state.shared, state.momentum = {}, {}
        for gradient in gradients:
            weight, shared = gradient.parameter, state.shared.get(gradient.name)
            if shared is None or shared.shape != weight.shape:
                self._share(gradient)
            elif shared.device != weight.device:
                for kept in (state.shared, state.momentum):
                    if gradient.name in kept:
                        kept[gradient.name] = kept[gradient.name].to(weight.device)

    def _share(self, gradient: Gradient) -> None:
        if gradient.parameter.requires_grad or gradient.name in self._state.shared:
            self._state.shared[gradient.name] = outer_step.wide_copy(gradient.parameter.detach())
            self._state.momentum.pop(gradient.name, None)

    def _agree(self, weights: Weights) -> None:
        """Takes up the state of the rank that has come furthest, since others may have joined."""
        context, name = self.context, self._name(weights, "progress")
        self._has_agreed = True
        told = objects.allgather_object(self._state.steps, name, context.everyone, True)
        if len(set(told.values())) > 1:
            root = max(told, key=told.__getitem__)
            own = self._state.common_part() if context.job.placement.rank == root else None
            context.step.outer = objects.allgather_object(own, name, context.everyone, True)[root]

    def after_skip(self, gradients: Sequence[Gradient]) -> None:
        """It counts, since the other hosts have not skipped theirs."""
        if self._is_open:
            self.before_step(gradients)
            self._advance(gradients)
            self._is_open, self._was_skipped = False, True

    def after_step(self, gradients: Sequence[Gradient]) -> None:
        if not self._was_skipped:
            self._advance(gradients)
        self._is_open = self._was_skipped = False

    def _advance(self, gradients: Sequence[Gradient]) -> None:
        state, settings = self._state, self.context.job.settings
        state.steps += 1
        self.context.job.comms.arranged_without_some = True
        self._apply_until(state.steps, gradients)
        cycle, total = settings.local_steps, sum(each.nbytes for each in state.shared.values())
        by_size = min(total // _SMALLEST_FRAGMENT, _MOST_FRAGMENTS)
        count = min(settings.bucket_count or max(by_size, 1), cycle)
        turns = [(index + 1) * cycle // count % cycle for index in range(count)]
        if state.steps % cycle in turns:
            overlaps = cycle > 1 and (count > 1 or by_size > 0)
            delay = max(cycle // _DELAYS_IN_A_CYCLE, 1) if overlaps else 0
            weights = self._weights(gradients)
            fragment = _cut(weights, count)[turns.index(state.steps % cycle)]
            self._begin(weights, fragment, state.steps + delay)
            self._apply_until(state.steps, gradients)

    def _begin(self, weights: Weights, fragment: list[str], due: int) -> None:
        context, state = self.context, self._state
        busy = {key for each in state.exchanges for key in each.changes}  # if the cuts have moved
        own = {key: weights[key] for key in fragment if key in state.shared and key not in busy}
        name = self._name(weights, f"step {state.steps}")
        exchange = outer_step.begin(context, name, own, due)
        if self._replicas.is_on(context.job.settings):
            digest = checksum.of(state.shared[key] for key in own)
            exchange.check = Vote(context.everyone, f"{name}, check", (), (digest,))
        state.exchanges.append(exchange)

    def _apply_until(self, step: float, gradients: Sequence[Gradient]) -> None:
        exchanges, settings = self._state.exchanges, self.context.job.settings
        while exchanges and exchanges[0].due <= step:
            exchange, weights = exchanges.pop(0), self._weights(gradients)
            outer_step.apply(self._state, exchange, weights, settings)
            self._check(exchange, weights)

    def _check(self, exchange: Exchange, weights: Weights) -> None:
        check, state = exchange.check, self._state
        if not (check and check.handle.wait()) or check.agrees_on(0):
            return
        if self._replicas.is_on(self.context.job.settings):
            everyone = self.context.among_everyone(self._name(weights, "shared weights"))
            store, shared = self._by_weight, dict(sorted(state.shared.items()))
            store.update((shared[key], each) for key, each in state.momentum.items())
            self._replicas.compare(everyone, shared, is_certain=True)
            state.momentum = {key: store.pop(x) for key, x in shared.items() if x in store}

    def synchronize_weights(self, gradients: Sequence[Gradient]) -> None:
        """It makes no outer step, so the mean of the hosts goes on as it would have."""
        context, weights = self.context, self._weights(gradients)
        self.before_step(gradients)
        name = self._name(weights, "synchronize_weights")
        most = max(objects.allgather_object(self._state.steps, name, context.everyone).values())
        while self._state.steps < most:
            self._advance(gradients)
        self._apply_until(float("inf"), gradients)
        outer_step.average(weights, name, context.everyone)
        self._averaged = checksum.of(weights.values())


def _cut(weights: Weights, count: int) -> list[list[str]]:
    """A tensor goes to the fragment that its middle falls in."""
    sizes = [each.numel() for each in weights.values()]
    fragments: list[list[str]] = [[] for _ in range(count)]
    total = sum(sizes) + 1
    for key, size, end in zip(weights, sizes, itertools.accumulate(sizes)):
        fragments[(end - size // 2) * count // total].append(key)
    return fragments
