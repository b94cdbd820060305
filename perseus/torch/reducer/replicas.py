"""PERSEUS_REPLICA_CHECK: compares the ranks' weights now and then, and may repair them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from perseus import log
from perseus.errors import DivergenceError
from perseus.settings import ReplicaCheck, Settings
from perseus.torch.ops import checksum, objects
from perseus.torch.reducer.gradient import Gradient
from perseus.torch.reducer.policy import SyncPolicy
from perseus.torch.reducer.step_state import Context, OptimizerState
from perseus.torch.reducer.vote import Vote
from perseus.transport.placement import list_ranks

_LONGEST_WAIT = 10.0
_RATES = "the learning rate"
_CAUSES = (
    "Likely causes: hvd.broadcast_parameters or hvd.broadcast_optimizer_state was not called after "
    "initialising, loading or join(); a learning rate or scheduler differs; a rank skipped a step "
    "or changed weights by itself; faulty memory"
)


class Replicas:
    def __init__(self, get_state: Callable[[], OptimizerState]) -> None:
        self._get_state = get_state
        self._steps_left = 1
        self._has_warned = self._has_waited_in_vain = False
        self.is_wanted = True
        self.has_joined = False  # under DDP, such a rank still takes part in rounds

    def make_due(self) -> None:
        self._steps_left = 1

    def note_step(self) -> None:
        self._steps_left -= 1

    def after_step(
        self, policy: SyncPolicy, gradients: Sequence[Gradient], may_communicate: bool = True
    ) -> None:
        if any(each.grad is not None for each in gradients):  # or else it may precede the broadcast
            self.note_step()
        if may_communicate and not self._has_waited_in_vain and self.is_due(policy):
            self.check(policy.context, gradients, is_certain=False)

    def is_on(self, settings: Settings) -> bool:
        mode = settings.replica_check
        return bool(self.is_wanted and mode) and not (
            mode is ReplicaCheck.WARN and self._has_warned
        )

    def is_due(self, policy: SyncPolicy) -> bool:
        can_compare = policy.context.comm.size > 1 and policy.replicas_agree
        return self._steps_left <= 0 and can_compare and self.is_on(policy.context.job.settings)

    def check(self, context: Context, gradients: Sequence[Gradient], is_certain: bool) -> None:
        """Unless it `is_certain` that all ranks call this, it may leave the check due."""
        trained = [each for each in gradients if each.parameter.requires_grad or each.arrival]
        weights = {g.name: g.parameter for g in sorted(trained, key=lambda each: each.name)}
        self.compare(context, weights, is_certain)

    def compare(
        self, context: Context, weights: Mapping[str, torch.Tensor], is_certain: bool
    ) -> None:
        # Shards that different rates have updated are gathered, and so leave the replicas equal.
        groups = self._get_state().groups if context.config.shards else []
        rates = tuple(float(group.get("lr", 0)) for group in groups)
        numbers = checksum.of(weights.values()), abs(hash(rates))
        vote = Vote(context.comm, f"{context.label}.replicas", (), numbers)
        if not is_certain and not vote.handle.wait(2, _LONGEST_WAIT):
            vote.handle.withdraw()
        if vote.handle.wait() and vote.handle.is_withdrawn():
            self._has_waited_in_vain = True  # from now on a round's vote tells when all are there
            return
        self._steps_left = context.job.settings.replica_check_steps
        if not (vote.agrees_on(0) and vote.agrees_on(1)):
            own = {_RATES: rates, **{repr(name): checksum.of([x]) for name, x in weights.items()}}
            name = f"{context.label}.checksums"
            told = objects.allgather_object(
                {} if self.has_joined else own, name, context.comm, True
            )
            self._react(context, weights, {rank: each for rank, each in told.items() if each})

    def _react(
        self,
        context: Context,
        weights: Mapping[str, torch.Tensor],
        by_rank: Mapping[int, Mapping[str, Hashable]],
    ) -> None:
        common = [key for key in by_rank[min(by_rank)] if all(key in x for x in by_rank.values())]
        odd = {key: _minority({rank: x[key] for rank, x in by_rank.items()}) for key in common}
        differing = [key for key in common if odd[key]]
        if not differing:
            return
        first, mode = differing[0], context.job.settings.replica_check
        ranks = list_ranks([context.job.rendezvous.shown(rank) for rank in odd[first]])
        usual = context.job.rendezvous.shown(min(set(by_rank) - set(odd[first])))
        others = "the majority" if 2 * len(odd[first]) < len(by_rank) else f"rank {usual}"
        more = f", and so do {len(differing) - 1} more parameters" if differing[1:] else ""
        message = (
            f"{context.label}: the replicas have diverged: on {ranks}, {first} differs from that "
            f"of {others}{more}. {_CAUSES}"
        )
        if mode is ReplicaCheck.RAISE:
            raise DivergenceError(message)
        if mode is ReplicaCheck.REPAIR:
            self._repair(context, weights, odd, sorted(by_rank))
            message += ". The weights and the optimizer's state have been repaired"
        self._has_warned = True
        if context.job.placement.rank == min(by_rank):
            log.warn(f"{message} (PERSEUS_REPLICA_CHECK)", stacklevel=2)

    def _repair(
        self,
        context: Context,
        weights: Mapping[str, torch.Tensor],
        odd: Mapping[str, list[int]],
        ranks: list[int],
    ) -> None:
        faults = collections.Counter(rank for each in odd.values() for rank in each)
        soundest, state = sorted(ranks, key=faults.__getitem__), self._get_state()

        def copy_from(root: int, value: Any, device: Any = None) -> Any:
            """Ranks that have joined would refuse a broadcast."""
            own = _on_host(value) if context.job.placement.rank == root else None
            told = objects.allgather_object(own, f"{context.label}.repair", context.comm, True)
            return _put_back(told[root], device)

        for name, weight in weights.items():
            if repr(name) not in odd:
                continue
            root = next(rank for rank in soundest if rank not in odd[repr(name)])
            own = [weight.detach(), *(store.get(weight) for store in state.stores)]
            value, *entries = copy_from(root, own, weight.device)
            weight.data.copy_(value)
            for store, entry in zip(state.stores, entries):
                store.pop(weight, None)
                store.update({} if entry is None else {weight: entry})
        options = [{k: v for k, v in group.items() if k != "params"} for group in state.groups]
        device = next((each.device for each in weights.values() if each.is_cuda), "cpu")
        for group, theirs in zip(state.groups, copy_from(soundest[0], options, device)):
            group.update(theirs)


def _minority(by_rank: Mapping[int, Hashable]) -> list[int]:
    """In a tie the lowest rank counts as right."""
    [(usual, _)] = collections.Counter(by_rank.values()).most_common(1)
    return [rank for rank, value in by_rank.items() if value != usual]


class _FromGpu(NamedTuple):
    """A pickle would put it on the sender's GPU."""

    tensor: torch.Tensor


def _on_host(value: Any) -> Any:
    if type(value) is dict:
        return {key: _on_host(each) for key, each in value.items()}
    if type(value) is list:
        return list(map(_on_host, value))
    return _FromGpu(value.cpu()) if torch.is_tensor(value) and value.is_cuda else value


def _put_back(value: Any, device: Any) -> Any:
    if type(value) is dict:
        return {key: _put_back(each, device) for key, each in value.items()}
    if type(value) is list:
        return [_put_back(each, device) for each in value]
    return value.tensor.to(device) if isinstance(value, _FromGpu) else value
