"""What a distributed optimizer has beyond the plain one, whose attributes it shares."""

from __future__ import annotations

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from perseus.job import current
from perseus.job.communicators import Communicator
from perseus.torch.gradients import Method, Reducer, fusing, nan_check, updates
from perseus.torch.gradients.stragglers import Stopwatch
from perseus.torch.horovod import placeholders, reduce_ops
from perseus.torch.horovod.compression import Compression

NamedParameters = Iterable[tuple[str, torch.Tensor]]

_newest: weakref.WeakKeyDictionary[Any, weakref.ref[Wrapping]] = weakref.WeakKeyDictionary()


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return list(itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups))


def wrapping_of(optimizer: Any) -> Wrapping | None:
    """The newest, from a distributed optimizer or from the plain one inside it."""
    reference = _newest.get(
        optimizer._wrapping.plain if hasattr(optimizer, "_wrapping") else optimizer
    )
    return reference() if reference else None


class Wrapping:
    def __init__(
        self,
        plain: Any,
        named: list[tuple[str, torch.Tensor]],
        method: Method,
        op: int,
        passes: int,
    ) -> None:
        self.plain = plain
        self.named = named
        self.method = method
        self.op = op
        self.patched_step: Callable[..., Any] | None = None
        self.synchronized = False
        self.skips_synchronize = False
        self._names = {id(parameter): name for name, parameter in named}
        self._unnamed_count = 0
        self._stopwatch: Stopwatch | None = None
        self._tracked: list[torch.Tensor] = []
        self.reducer = Reducer(self._name_parameters(), method, passes)
        _newest[plain] = weakref.ref(self)

    def _name_parameters(self) -> NamedParameters:
        parameters = parameters_of(self.plain)
        self._tracked = parameters
        distinct = {id(parameter): parameter for parameter in parameters}
        for key, parameter in distinct.items():
            if key not in self._names:
                self._names[key] = f"parameter {self._unnamed_count}"
                self._unnamed_count += 1
                self.named.append((self._names[key], parameter))
        return [(self._names[key], parameter) for key, parameter in distinct.items()]

    def follow_parameters(self) -> None:
        now = parameters_of(self.plain)
        if len(now) != len(self._tracked) or any(map(operator.is_not, now, self._tracked)):
            self.reducer.track(self._name_parameters())

    def synchronize(self) -> None:
        self.follow_parameters()
        placeholders.drop(self._tracked)
        self.reducer.synchronize()
        if hasattr(self.plain, "_agree_on_scale"):
            self.plain._agree_on_scale(
                f"{self.reducer.label}.scale", self.method.comm_in(current.job())
            )

    def synchronize_whole(self) -> None:
        """A sharded optimizer's gradients are gathered too."""
        self.synchronize()
        self.reducer.gather()

    def step(self, closure: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def update(prepare: Callable[[], None]) -> Any:
            def evaluate() -> Any:
                if evaluated:
                    return evaluated.pop()
                loss = closure()
                prepare()
                return loss

            # Where possible the optimizer calls the closure: it may move the weights beforehand.
            evaluated: list[Any] = []
            if not callable(closure):
                prepare()
            elif self.reducer.may_hold():
                with torch.enable_grad():
                    evaluated.append(evaluate())
            if self.reducer.holds:
                return evaluated.pop() if evaluated else None
            if callable(closure):
                return self.plain.step(evaluate, *args, **kwargs)
            leading = (closure,) if args or closure is not None else ()
            return self.plain.step(*leading, *args, **kwargs)

        job = current.running()
        fusing.choose(self.plain, job is not None and job.settings.fused_optimizer)
        result = self._step_with_adasum(update) if self.method.adasum else update(self._reduce)
        if not updates.is_told_to_skip(self.plain):
            self.reducer.note_step()
        self.reducer.reset()
        self._time_step()
        return result

    def _time_step(self) -> None:
        job = current.running()
        if job is None or not job.settings.perf_check_steps:
            return
        comm = self.method.comm_in(job)
        if comm is None or comm.size == 1:
            return
        # After a join the ranks have made different numbers of steps, so they count anew.
        if self._stopwatch is None or self._stopwatch.key != (job, comm, job.comms.joins):
            self._stopwatch = Stopwatch(job, comm, self.reducer.label)
        self._stopwatch.note_step()

    def _reduce(self) -> None:
        if hasattr(self.plain, "found_inf"):
            self.reducer.note_scale(getattr(self.plain, "grad_scale", None))
        if self.skips_synchronize:
            self.reducer.settle()
        else:
            self.synchronize()
        self.reducer.forget_dropped()
        if not updates.is_told_to_skip(self.plain):
            self.reducer.check_finite()

    def _step_with_adasum(self, update: Callable[[Callable[[], None]], Any]) -> Any:
        job = current.job()
        comm = self.method.comm_in(job)
        self.synchronize()

        def check() -> None:
            if comm and job.settings.nan_check:
                overflowed = found_inf or updates.is_told_to_skip(self.plain)
                gradients = [] if overflowed else self.reducer.gradients
                nan_check.raise_if_any_own_is_not_finite(self.reducer.label, gradients, comm)

        with self._combining(comm), updates.unscaling(self.plain) as is_finite:
            found_inf = not is_finite
            return update(check) if is_finite else check()

    def _combining(self, comm: Communicator | None) -> contextlib.AbstractContextManager[None]:
        if comm is None or comm.size == 1:
            return contextlib.nullcontext()
        options = reduce_ops.options_for(reduce_ops.Adasum, 1, 1, False, comm)
        return updates.combining(
            self.reducer, options, self.method.compressor or Compression.none, comm
        )
