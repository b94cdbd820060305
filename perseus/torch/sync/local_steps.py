"""PERSEUS_LOCAL_STEPS: each host trains by itself, and the hosts pool their changes now and then.

The weights are cut into fragments, which take turns. A fragment's changes travel during the next
steps, and are applied after a fixed number of those, so that no clock decides a result.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import torch

from perseus._core import ReduceOp
from perseus.errors import SettingsError
from perseus.runtime.communicators import Communicator
from perseus.runtime.job import Job
from perseus.settings import Settings, variable_of
from perseus.torch.compat import loading
from perseus.torch.ops import checksum, objects
from perseus.torch.reducer import noise
from perseus.torch.reducer.config import ReducerConfig
from perseus.torch.reducer.gradient import Gradient
from perseus.torch.reducer.outer_state import Named, OuterState
from perseus.torch.reducer.policy import SyncPolicy
from perseus.torch.reducer.replicas import Replicas
from perseus.torch.reducer.step_state import Context, OptimizerState
from perseus.torch.sync import outer_step

_VARIABLE = variable_of("local_steps")
_MOST_FRAGMENTS = 8
_SMALLEST_FRAGMENT = 1 << 18  # a smaller model crosses in about a round trip, and does not overlap
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter  # others may have no memory of their own


class LocalSteps(SyncPolicy):
    name = "local steps"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.reduces_gradients = context.comm.size > 1
        self._by_weight: dict[torch.Tensor, torch.Tensor] = {}  # the momentum, during a repair
        self._replicas = Replicas(functools.partial(OptimizerState, [], [self._by_weight]))
        self._has_agreed = False
        self._is_open = self._was_skipped = False  # the step of the last backward pass
        self._gradients: Sequence[Gradient] = ()  # from the first step on
        loading.observe(self._note_load)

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

    def _trained(self, gradients: Sequence[Gradient]) -> Named:
        """With those that have been frozen since their last exchange."""
        shared = self._state.shared
        trained = (g for g in gradients if g.parameter.requires_grad or g.name in shared)
        return {g.name: g.parameter for g in sorted(trained, key=lambda g: g.name)}

    def _name(self, what: str) -> str:
        """The context's label may differ among hosts."""
        shapes = sorted((each.name, each.parameter.shape) for each in self._gradients)
        first = shapes[0][0] if shapes else "nothing"
        return f"local steps of {first} ({noise.of(str(shapes)) % 2**16:04x}).{what}"

    def begin_pass(self) -> None:
        self._is_open, self._was_skipped = True, False

    def _note_load(self, tensors: list[torch.Tensor]) -> None:
        """The outer step would take the jump for a direction, and go on in it."""
        plain = (x for x in tensors if type(x) in _PLAIN_TYPES and x.layout is torch.strided)
        places = set(map(torch.Tensor.data_ptr, plain))
        names = {each.name for each in self._gradients if each.parameter.data_ptr() in places}
        self._state.loaded |= names
        for exchange in self._state.exchanges:
            exchange.overwritten += names & exchange.changes.keys()

    def before_step(self, gradients: Sequence[Gradient]) -> None:
        """A parameter's weights before its first step are taken as shared."""
        self._gradients = gradients
        if not self._has_agreed:
            self._agree()
        state = self._state
        for gradient in gradients:
            key, parameter = gradient.name, gradient.parameter
            shared = state.shared.get(key)
            if shared is None and not parameter.requires_grad:
                continue
            if shared is None or shared.shape != parameter.shape:
                state.shared[key] = outer_step.read(self.context.get_state(), parameter)
                state.momentum.pop(key, None)
                state.loaded.discard(key)
            elif shared.device != parameter.device:
                for kept in (each for each in (state.shared, state.momentum) if key in each):
                    kept[key] = kept[key].to(parameter.device)

    def _agree(self) -> None:
        """Takes up the state of the rank that has come furthest, since others may have joined."""
        context, name = self.context, self._name("progress")
        self._has_agreed = True
        told = objects.allgather_object(self._state.steps, name, context.everyone, True)
        if len(set(told.values())) > 1:
            root = max(told, key=told.__getitem__)
            own = self._state.without_exchanges() if context.job.placement.rank == root else None
            context.step.outer = objects.allgather_object(own, name, context.everyone, True)[root]

    def after_skip(self, gradients: Sequence[Gradient]) -> None:
        """It counts, since the other hosts have not skipped theirs."""
        if self._is_open:
            self.before_step(gradients)
            self._count_step()
            self._is_open, self._was_skipped = False, True

    def after_step(self, gradients: Sequence[Gradient]) -> None:
        if not self._was_skipped:
            self._count_step()
        self._is_open = self._was_skipped = False

    def _count_step(self) -> None:
        """Unless a host that has made fewer steps waits for this one: that can then catch up."""
        state, settings = self._state, self.context.job.settings
        self.context.job.comms.arranged_without_some = True
        if not self._apply_until(state.steps + 1, give_way=1):
            return
        state.steps += 1
        cycle, total = settings.local_steps, sum(each.nbytes for each in state.shared.values())
        by_size = min(total // _SMALLEST_FRAGMENT, _MOST_FRAGMENTS)
        count = min(settings.bucket_count or max(by_size, 1), cycle)
        turns = [(index + 1) * cycle // count % cycle for index in range(count)]
        if state.steps % cycle in turns:
            delay = cycle // 2 if count > 1 or by_size > 0 else 0
            fragments = _cut(self._trained(self._gradients), count)
            self._begin(fragments[turns.index(state.steps % cycle)], state.steps + delay)
            self._apply_until(state.steps, give_way=1)

    def _begin(self, fragment: Named, due: int) -> None:
        context, state = self.context, self._state
        busy = {key for each in state.exchanges for key in each.changes}  # if the cuts have moved
        own = {
            key: each for key, each in fragment.items() if key in state.shared and key not in busy
        }
        checks = self._replicas.is_on(context.job.settings)
        digest = checksum.of(state.shared[key] for key in own) if checks else 0
        name = self._name(f"step {state.steps}")
        state.exchanges.append(outer_step.begin(context, name, own, due, digest))

    def _apply_until(self, step: float, give_way: int = 0) -> bool:
        exchanges = self._state.exchanges
        while exchanges and exchanges[0].due <= step:
            if not exchanges[0].wait(give_way):
                return False
            exchange, name = exchanges.pop(0), self._name("restarts")
            outer_step.apply(self.context, name, exchange, self._trained(self._gradients))
            if not exchange.do_ranks_agree:
                self._compare_shared_weights()
        return True

    def _compare_shared_weights(self) -> None:
        state, store = self._state, self._by_weight
        if self._replicas.is_on(self.context.job.settings):
            everyone = self.context.among_everyone(self._name("shared weights"))
            shared = dict(sorted(state.shared.items()))
            store.update((shared[key], each) for key, each in state.momentum.items())
            self._replicas.compare(everyone, shared, is_certain=True)
            state.momentum = {key: store.pop(x) for key, x in shared.items() if x in store}

    def synchronize_weights(self, gradients: Sequence[Gradient]) -> None:
        """It makes no outer step, so the mean of the hosts goes on as it would have."""
        self.before_step(gradients)
        context, name = self.context, self._name("synchronize_weights")
        most = max(objects.allgather_object(self._state.steps, name, context.everyone).values())
        while self._state.steps < most:
            self._count_step()
        self._apply_until(math.inf)
        outer_step.average(context.get_state(), self._trained(gradients), name, context.everyone)
        if most == 0:  # the ranks' first weights may have differed
            self._state.shared.clear()


def _cut(parameters: Named, count: int) -> list[Named]:
    """A tensor goes to the fragment that its middle falls in."""
    sizes = [each.numel() for each in parameters.values()]
    fragments: list[Named] = [{} for _ in range(count)]
    total = sum(sizes) + 1
    for key, size, end in zip(parameters, sizes, itertools.accumulate(sizes)):
        fragments[(end - size // 2) * count // total][key] = parameters[key]
    return fragments
