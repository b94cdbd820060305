"""What a distributed optimizer has beyond the plain one, whose attributes it shares."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from perseus.errors import SettingsError
from perseus.runtime import current, stats
from perseus.runtime.job import Job
from perseus.torch import algorithms, sync  # noqa: F401  they register themselves
from perseus.torch.compat import grad_scaler
from perseus.torch.horovod import placeholders, reduce_ops
from perseus.torch.horovod.optimizer_options import Options
from perseus.torch.optim import extensions, fused_step, grad_scaling
from perseus.torch.optim.extensions import OptimizerExtension, Order, parameters_of
from perseus.torch.optim.substitution import Substitution
from perseus.torch.reducer import policy
from perseus.torch.reducer.config import ReducerConfig
from perseus.torch.reducer.label import Label
from perseus.torch.reducer.reducer import Reducer, State
from perseus.torch.reducer.step_state import OptimizerState
from perseus.torch.reducer.stragglers import Stopwatch
from perseus.torch.reducer.tracker import Tracker

NamedParameters = Iterable[tuple[str, torch.Tensor]]


class Wrapping(OptimizerExtension):
    order = Order.DISTRIBUTION

    def __init__(self, plain: Any, named: NamedParameters, options: Options, passes: int) -> None:
        self.plain, self.options = plain, options
        self.patched_step: Callable[..., Any] | None = None
        self.synchronized = self.skips_synchronize = False
        self._stopwatch = Stopwatch()
        self._job: weakref.ref[Job] | None = None
        self.reducer = Reducer(self._check(options), self._get_state, is_lockstep=False)
        self.reducer.passes_per_step = passes
        names, listed = (
            {each: name for name, each in named},
            functools.partial(parameters_of, plain),
        )
        self.tracker = Tracker(self.reducer, listed, names, self._try_to_connect)
        self.label = Label(min(self.tracker.name_all().values(), default=""), options.ranks)
        grad_scaling.install()
        extensions.add(plain, self)

    def _check(self, options: Options) -> ReducerConfig:
        config = options.config()
        if options.op == reduce_ops.Adasum and extensions.of(self.plain).find(Substitution):
            raise ValueError("op=Adasum cannot go with a sharded optimizer or with master weights")
        if job := current.running():
            policy.choose(job.settings, config)
        return config

    @property
    def combines_updates(self) -> bool:  # type: ignore[override]
        return self.options.op == reduce_ops.Adasum

    def configure(self, **changes: Any) -> None:
        options = dataclasses.replace(self.options, **changes)
        config, self.options = self._check(options), options
        if config != self.reducer.config:
            with self.reducer.exclusive():
                self.reducer.disconnect()
                self.reducer.config = config
                self.tracker.settle_claims()

    def release(self) -> None:
        extensions.of(self.plain).remove(self)
        self.tracker.release()
        self.label.release()
        del self.plain

    def _get_state(self) -> OptimizerState:
        own = [store for each in extensions.of(self.plain) for store in each.state()]
        masters = [each.master_of for each in extensions.of(self.plain)]
        stores = [] if self.options.shards else [self.plain.state, *own]
        return OptimizerState(self.plain.param_groups, stores, masters)

    def _connect(self, job: Job | None) -> None:
        reducer = self.reducer
        if self._job and self._job() is not job:
            reducer.leave_job()
        self._job = weakref.ref(job) if job else None
        comm, rounds = reducer.config.comm_in(job) if job else None, reducer.rounds
        if not (job and comm and (comm.size > 1 or job.settings.has_work_alone)):
            reducer.disconnect()
        elif not rounds or (rounds.context.everyone, rounds.epoch[1]) != (comm, job.comms.epoch):
            reducer.connect(job, comm, self.label)

    def connect(self) -> None:
        self.tracker.follow()
        self._connect(current.job())

    def _try_to_connect(self) -> None:
        try:
            self._connect(current.running())
        except (ValueError, SettingsError):  # such as a process set that is gone: step() raises
            self.reducer.disconnect()

    def _note_use(self) -> None:
        self.tracker.note_use()
        extensions.add(self.plain, self)

    def zero_grad(self, *args: Any, **kwargs: Any) -> Any:
        with self.reducer.exclusive():
            self._note_use()
            self.reducer.discard()
        return self.plain.zero_grad(*args, **kwargs)

    def synchronize(self, is_for_program: bool = False) -> None:
        """For the program, a sharded optimizer's gradients are gathered too."""
        job, reducer = current.job(), self.reducer
        with reducer.exclusive():
            self.tracker.follow()
            extensions.add(self.plain, self)
            variables = job.settings.state_variables
            if variables and (shared := self.tracker.shared_with_younger()):
                raise SettingsError(
                    f"{variables[0]} cannot go with a parameter in two optimizers, "
                    f"each of which would keep state of its own for it: {shared.name!r}"
                )
            placeholders.drop(each.parameter for each in reducer.gradients)
            self._connect(job)
            reducer.synchronize()
            self._note_use()  # only now, when any other holder of the hooks has finished its round
            for extension in extensions.of(self.plain):
                if reducer.rounds and reducer.rounds.context.comm.size > 1:
                    extension.after_reduction(reducer.rounds.context)
            if is_for_program:
                reducer.gather()
                reducer.hand_back()

    def before_inspection(self, scaler: Any) -> None:
        job, step = current.running(), self.reducer.step
        if job and job.settings.residual_variables and scaler and step.known_scale is None:
            step.known_scale = scaler.get_scale()  # no pass shows it for gradients set by hand
        if job and not self.skips_synchronize:
            self.synchronize()

    @contextlib.contextmanager
    def unscaling(self) -> Iterator[None]:
        with self.reducer.exclusive():
            yield
            self.reducer.note_unscaled()

    def looking(self) -> contextlib.AbstractContextManager[object]:
        """Or it would pass for an edit, and cost two checksums."""
        is_final = self.reducer.state is State.REDUCED
        return self.reducer.exclusive() if is_final else contextlib.nullcontext()

    def after_scaler(self) -> None:
        with self.reducer.exclusive():
            self.reducer.after_skip()

    def step(self, closure: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        job, reducer, plain = current.running(), self.reducer, self.plain
        fused_step.choose(plain, bool(job and job.settings.fused_optimizer))
        with reducer.exclusive():
            self._connect(job)
            rounds, is_local, result = reducer.rounds, self.combines_updates, None
            if rounds and not rounds.policy.reduces_gradients:
                self.tracker.follow()
        with contextlib.ExitStack() as stack:
            if rounds and rounds.context.comm.size > 1:
                stack.enter_context(rounds.policy.updating(reducer.gradients))
            if is_local and not stack.enter_context(grad_scaler.as_if_fused(plain)):
                self._prepare(is_skipped=True)
            else:
                result = self._update(closure, args, kwargs)
        with reducer.exclusive():
            is_skipped = not is_local and reducer.minds_skips and extensions.is_skipped(plain)
            for extension in extensions.of(plain):
                extension.after_step()
            reducer.after_step(is_skipped)
        if reducer.rounds:
            self._stopwatch.note_step(reducer.rounds.context)
        stats.note_step(self)
        return result

    def _prepare(self, is_skipped: bool = False) -> None:
        if not self.skips_synchronize:
            self.synchronize()
        with self.reducer.exclusive():
            self.reducer.before_step(lambda: is_skipped or extensions.is_skipped(self.plain))

    def _update(self, closure: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def evaluate() -> Any:
            if evaluated:
                return evaluated.pop()
            loss = closure()
            self._prepare()
            return loss

        # Where possible the optimizer calls the closure: it may move the weights beforehand.
        evaluated: list[Any] = []
        if not callable(closure):
            self._prepare()
        elif self.reducer.rounds and self.reducer.rounds.may_hold:
            with torch.enable_grad():
                evaluated.append(evaluate())
        if self.reducer.rounds and self.reducer.rounds.policy.holds:
            return evaluated.pop() if evaluated else None
        if callable(closure):
            return self.plain.step(evaluate, *args, **kwargs)
        leading = (closure,) if args or closure is not None else ()
        return self.plain.step(*leading, *args, **kwargs)
