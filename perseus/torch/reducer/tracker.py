"""Follows an optimizer's parameters through autograd, and tells its reducer."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.nn.parameter import is_lazy

from perseus import _core
from perseus.torch import cuda
from perseus.torch.compat import autograd, grad_access
from perseus.torch.compat.autograd import Backward, HookSet, ParameterHook
from perseus.torch.reducer.gradient import OWN, Gradient
from perseus.torch.reducer.reducer import Reducer, State

# The trackers of each parameter, by its id. The last has the hooks, so two never send at once.
_claims: dict[int, list[Tracker]] = {}
_counter = itertools.count()
_postponed: list[Callable[[], None]] = []


class Tracker:
    """Between two of autograd's kernels the interpreter is out of the caches, and a Python hook
    costs several times what one turn of a loop does. So the hooks are C++, and mostly take notes.
    Those before an addition are not even there until a step has a second pass, or the program has
    hooks of its own.
    """

    def __init__(
        self,
        reducer: Reducer,
        list_parameters: Callable[[], list[torch.Tensor]],
        names: dict[torch.Tensor, str],
        connect: Callable[[], object],
    ) -> None:
        """`connect` readies the reducer for the job."""
        self._reducer, self._list_parameters, self._connect = reducer, list_parameters, connect
        self.names, self._serial = names, next(_counter)
        self._listed: Sequence[torch.Tensor] = ()
        self._lazy: Sequence[torch.Tensor] = ()
        self._by_id: dict[int, Gradient] = {}
        self._hooks: dict[int, list[ParameterHook]] = {}
        self._has_hooks_before = False
        self._hook_set: HookSet | None = None
        self._backward: Backward | None = None
        self._is_used = False
        self._free: set[Gradient] = set()  # their next addition needs no attention
        self._arrived: list[torch.Tensor] = []
        self._due = [1]  # how many arrivals the hook collects before it calls back
        self._probes: list[Callable[[], tuple[int, int]]] = []
        self._streams: set[tuple[int, int]] = set()  # on which gradients have been accumulated
        self._after = _core.batching_hook(
            self._arrived, self._due, self._take_arrivals, self._probes, self._streams
        )
        reducer.catch_up = lambda: self._take_arrivals() if self._backward else self.follow()
        reducer.sharing.take_over = self._take_over
        self.follow()
        autograd.observe(self._before_backward)

    def name_all(self) -> dict[torch.Tensor, str]:
        found: dict[torch.Tensor, str] = {}
        for index, parameter in enumerate(self._list_parameters()):
            found.setdefault(parameter, self.names.get(parameter, f"parameter {index}"))
        return found

    def follow(self) -> None:
        """Parameters may have been added, replaced, or given their shape by a first batch."""
        listed = self._list_parameters()
        is_same = len(listed) == len(self._listed) and all(map(operator.is_, listed, self._listed))
        if is_same and all(map(is_lazy, self._lazy)):
            return
        self._listed, self._lazy = listed, list(filter(is_lazy, listed))
        before, self._by_id = self._by_id, {}
        for parameter, name in self.name_all().items():
            if not is_lazy(parameter):
                gradient = before.get(id(parameter)) or Gradient(name, parameter)
                self._by_id[id(parameter)], gradient.name = gradient, name
        for key in before.keys() - self._by_id.keys():
            self.names.pop(before[key].parameter, None)
            self._unhook(key)
            _claims[key].remove(self)
        self._reducer.track(list(self._by_id.values()))
        for key in self._by_id.keys() - before.keys():
            rivals = _claims.setdefault(key, [])
            # One rank may build an optimizer that it never uses, which must not disturb another.
            rivals.insert(0 if rivals and rivals[-1]._is_used else len(rivals), self)
        _settle_claims(before.keys() ^ self._by_id.keys())
        self._note_sharing()

    def note_use(self) -> None:
        """The optimizer that has come into use last gets the hooks of shared parameters."""
        if not self._is_used:
            self.follow()
            for key in self._by_id:
                _claims[key].sort(key=lambda each: each is self)
            self.settle_claims()
            self._is_used = True

    def settle_claims(self) -> None:
        """Gives each parameter the hooks and the twins that it should have."""
        _settle_claims(self._by_id)

    def _take_over(self) -> None:
        for holder in self._holders():
            with holder._reducer.exclusive():
                holder._reducer.disconnect()
        self._is_used = False
        self.note_use()

    def _holders(self) -> list[Tracker]:
        """Those among the same ranks. No vote could tell that all ranks of another are there."""
        found = {_claims[key][-1] for key in self._by_id.keys() - self._reducer.watched.keys()}
        alike = (each for each in found if each._reducer.config.ranks == self._reducer.config.ranks)
        return sorted(alike, key=lambda each: each._serial)

    def _note_sharing(self) -> None:
        sharing, watched = self._reducer.sharing, self._reducer.watched
        sharing.holders = self._holders()
        sharing.held = {each for key, each in self._by_id.items() if key not in watched}
        sharing.has_twins = any(each.twins for each in self._by_id.values())

    @property
    def is_busy(self) -> bool:
        return self._reducer.state is not State.IDLE

    def synchronize(self) -> None:
        with self._reducer.exclusive():
            self.follow()
            self._connect()
            self._reducer.synchronize()
            self._reducer.hand_back()

    def shared_with_younger(self) -> Gradient | None:
        keys = (key for key in self._by_id if _claims[key][1:])
        found = (key for key in keys if any(each._serial > self._serial for each in _claims[key]))
        return next((self._by_id[key] for key in found), None)

    def release(self) -> None:
        """Lets go of the tensors and the job now, as cycles keep this object until a collection."""
        autograd.unobserve(self._before_backward)
        with self._reducer.exclusive():
            self._backward, self._arrived[:] = None, []
            self._reducer.leave_job()
            self._list_parameters = list
            self.follow()
            self.names.clear()

    def _hook(self, key: int) -> None:
        gradient = self._reducer.watched[key] = self._by_id[key]
        parameter = gradient.parameter
        can_train = parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex())
        if can_train and key not in self._hooks:
            self._hooks[key], self._hook_set = [ParameterHook(parameter, self._after, True)], None
        if self._has_hooks_before and len(hooks := self._hooks.get(key, [])) == 1:
            before = _core.gated_hook(self._free, gradient, self._before_addition)
            hooks.append(ParameterHook(parameter, before))
            self._hook_set = None

    def _unhook(self, key: int) -> None:
        if gradient := self._reducer.watched.pop(key, None):
            self._reducer.give_up(gradient)
        for hook in self._hooks.pop(key, ()):
            hook.remove()
            self._hook_set = None

    def _get_hook_set(self) -> HookSet:
        self._hook_set = self._hook_set or HookSet(itertools.chain(*self._hooks.values()))
        return self._hook_set

    def _before_backward(self, backward: Backward) -> None:
        _run_postponed()
        with self._reducer.exclusive():
            if self._backward is None:  # or else another thread is in a pass
                self.follow()
                is_plain = self._reducer.expect_pass() and not self._get_hook_set().has_company
                if not (is_plain or self._has_hooks_before):
                    self._has_hooks_before = True
                    self.settle_claims()
                self._get_hook_set().refresh()
        backward.exits.push(functools.partial(self._after_backward, backward))

    def _before_addition(self, gradient: Gradient, addend: torch.Tensor | None) -> None:
        backward = autograd.current()
        if backward and backward.accumulates:
            with self._reducer.exclusive():
                if self._backward is None:
                    self._begin_pass(backward)
                self._reducer.before_addition(gradient, addend)

    def _begin_pass(self, backward: Backward) -> None:
        reducer, self._backward = self._reducer, backward
        self._connect()
        reducer.begin_pass()
        if self._has_hooks_before:
            self._free.update([each for each in reducer.gradients if each.status is OWN])
        gpus = reducer.rounds.gpus if reducer.rounds else ()
        self._probes[:] = [functools.partial(_current_stream, gpu) for gpu in gpus]
        self._streams.clear()
        self._streams.update(probe() for probe in self._probes)

    def _take_arrivals(self, sends: bool = True) -> None:
        with self._reducer.exclusive():
            arrived = [self._by_id[id(each)] for each in self._arrived[:]]
            del self._arrived[: len(arrived)]
            if self._backward is None and (backward := autograd.accumulating()):
                self._begin_pass(backward)
            if self._backward:
                self._due[0] = self._reducer.mark_ready(arrived, self._streams if sends else None)

    def _after_backward(self, backward: Backward, failure: object, *_: object) -> None:
        _run_postponed()
        with self._reducer.exclusive():
            if self._backward is backward:
                self._take_arrivals(sends=False)
                self._backward, self._due[0] = None, 1
                self._free.clear()
                self._reducer.abandon_pass() if failure else self._reducer.end_pass()
            elif self._hooks and backward.is_constant():
                self._connect()
                self._reducer.note_empty_pass()


def _current_stream(gpu: int) -> tuple[int, int]:
    return gpu, cuda.current_stream(gpu)


def between_passes(action: Callable[[], None]) -> None:
    """For a finalizer, which the collector may run in the middle of a pass or of a round."""
    _postponed.append(action)
    _run_postponed()


def _run_postponed() -> None:
    while _postponed and not (autograd.current() or grad_access.is_unseen()):
        _postponed.pop()()


def _settle_claims(keys: Iterable[int]) -> None:
    affected: set[Tracker] = set()
    for key in keys:
        trackers = _claims[key]
        for tracker in trackers:
            config, others = tracker._reducer.config, (t for t in trackers if t is not tracker)
            twins = [other._by_id[key] for other in others if other._reducer.config == config]
            with tracker._reducer.exclusive():  # its round may be going on in the background
                tracker._by_id[key].twins = twins
                tracker._hook(key) if tracker is trackers[-1] else tracker._unhook(key)
        affected.update(trackers)
        if not trackers:
            del _claims[key]
    for tracker in affected:
        tracker._note_sharing()
