"""Follows autograd, and decides when rounds happen."""

from __future__ import annotations

import collections
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from perseus.errors import SettingsError, ShutdownError
from perseus.job import current
from perseus.job.startup import Job
from perseus.torch.gradients import accumulation, loss_scale, nan_check, scattering
from perseus.torch.gradients.arrivals import NEVER, Arrivals, adds_to_grad
from perseus.torch.gradients.bucket import Origin
from perseus.torch.gradients.claim import Claim
from perseus.torch.gradients.course import Course
from perseus.torch.gradients.gradient import Gradient, Merge, Method
from perseus.torch.gradients.rounds import Patience, Rounds

_LEAST_PATIENCE_SECONDS = 0.1

_Counts = collections.Counter[tuple[str, object]]

_label_counts = _Counts()
_counts_of_job: weakref.WeakKeyDictionary[Job, _Counts] = weakref.WeakKeyDictionary()


class Reducer:
    """Gradients are reduced when `backward()` returns, provided that all ranks made that pass.

    Ranks may also make different passes: a backward that would wait forever returns unreduced, and
    `synchronize()`, which all ranks must call before they step, makes up for it.
    """

    def __init__(
        self, parameters: Iterable[tuple[str, torch.Tensor]], method: Method, passes_per_step: int
    ) -> None:
        if job := current.running():
            method.require_sense(job.settings)
        self.passes_per_step = passes_per_step
        self.method = method
        self.gradients: list[Gradient] = []
        self._by_id: dict[int, Gradient] = {}  # of the parameter
        self._claims: dict[Gradient, Claim] = {}
        self._sums = method.sums
        self._rounds: Rounds | None = None
        self.course = Course()
        self._passes = 0  # since the last round
        self._pass_number = 0
        self._arrivals = Arrivals(self._on_arrivals)
        # Autograd has a thread for each device, and a model may be partly on the host.
        self._hook_lock = threading.RLock()
        self._arrival_count = 0
        self._sending = False
        # Only autograd holds the callback, so this also dies when a backward pass raises.
        self._end_of_pass: Callable[[], object | None] = lambda: None
        self._patience = 0.0
        self._witness: tuple[torch.Tensor, int] | None = None
        self.track(parameters)
        self._first_name = min((gradient.name for gradient in self.gradients), default="")
        # Ranks may build their optimizers in different orders, and two may share all names.
        self.label = self._next_label(_label_counts)
        self._labelled_for: weakref.ref[Job] | None = None

    def _next_label(self, counts: _Counts) -> str:
        counts[self._first_name, self.method.ranks] += 1
        return f"optimizer {counts[self._first_name, self.method.ranks]} of {self._first_name}"

    def track(self, parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
        """Sets the parameters. Those that were tracked before keep their name and state."""
        self._note_arrivals()
        before = dict(self._by_id)
        self.gradients = [
            before.pop(id(each)) if id(each) in before else self._hook(Gradient(name, each))
            for name, each in parameters
        ]
        self._by_id = {id(gradient.parameter): gradient for gradient in self.gradients}
        for gradient in before.values():
            self._claims.pop(gradient).drop()

    def release(self) -> None:
        """Lets go of the tensors and the job now, as cycles keep this object until a collection."""
        self._forget_plan()
        self._witness = None
        self.track(())

    def _hook(self, gradient: Gradient) -> Gradient:
        before = functools.partial(self._before_addition, gradient)
        self._claims[gradient] = Claim(gradient, self.method, before, self._arrivals.hook)
        return gradient

    def _before_addition(self, gradient: Gradient, _: torch.Tensor) -> None:
        """Reentrant checkpointing delivers a shared weight's gradient again, with no warning."""
        bucket = gradient.bucket
        if bucket is not None and bucket.handle is not None and self._rounds:
            with self._hook_lock:
                if self._rounds.job is current.running():
                    self._rounds.settle([bucket])
        if gradient.scattered and self._rounds and adds_to_grad():
            scattering.follow_replacement(gradient, self._rounds.comm)
            scattering.take_back(gradient, self._rounds.comm)
        if self.course.is_open:
            with self._hook_lock:
                self._reopen(gradient)
        if not self._sums or self._rounds is None or self.course.holds:
            return
        if gradient.reduced is None or adds_to_grad():
            gradient.undo_sum(self._rounds.comm.size)

    def _reopen(self, gradient: Gradient) -> None:
        """There has been a round since the last step. It counts if its gradients still stand."""
        if self._end_of_pass() is None:
            self.course.forget_step_if_zeroed(self.gradients)
        if gradient.parameter.grad is None:
            gradient.rest.propose(None)
        if gradient.merge is not Merge.NOT_YET and adds_to_grad():
            accumulation.reopen(gradient, gradient.parameter.grad, self.course)

    def _note_arrivals(self) -> None:
        for parameter in self._arrivals.take():
            gradient = self._by_id[id(parameter)]
            gradient.fresh = True
            gradient.reduced = None
            gradient.arrival = self._arrival_count = self._arrival_count + 1
            if gradient.last_pass == self._pass_number:
                gradient.repeats = True
            gradient.last_pass = self._pass_number
            bucket = gradient.bucket
            if bucket is not None and bucket.handle is None:
                bucket.missing -= not gradient.repeats

    def _on_arrivals(self) -> None:
        """At the first gradient of a pass, and whenever a bucket can have become complete."""
        with self._hook_lock:
            self._send_complete_buckets()

    def _send_complete_buckets(self) -> None:
        if self._end_of_pass() is None:
            self._begin_pass()
        self._note_arrivals()
        rounds = self._rounds
        due = rounds.send_complete_buckets(self._arrivals.streams) if rounds else NEVER
        self._arrivals.fall_due_at(due)

    def _begin_pass(self) -> None:
        try:
            rounds = self._rounds_in(current.running())
        except ValueError:  # the process set is gone, which only matters to a step
            rounds = None
        self._pass_number += 1
        self._passes += 1
        self._sending = rounds is not None and self._passes >= self.passes_per_step
        self._witness = None
        self.course.known_scale = loss_scale.in_force()
        self._arrivals.watch_streams(rounds.gpu if rounds else None)
        if self._rounds:
            self._rounds.begin_pass(self._sending)
        callback = functools.partial(self._end_pass)
        self._end_of_pass = weakref.ref(callback, self._abandon_pass)
        engine: Any = torch.autograd.Variable._execution_engine
        engine.queue_callback(callback)

    def _abandon_pass(self, _: object) -> None:
        self._arrivals.fall_due_at(1)
        self._note_arrivals()
        if self._rounds:
            self._rounds.abandon_pass()

    def _end_pass(self) -> None:
        self._end_of_pass = lambda: None
        self._arrivals.fall_due_at(1)
        self._note_arrivals()
        if not self._sending or self._rounds is None:
            return
        started = time.monotonic()
        try:
            outcome = self._rounds.close(self.gradients, Patience(self._patience))
        except ShutdownError:
            # The others are done, and this pass may be only for this rank's own use.
            self._forget_job()
            return
        if outcome is not None:
            self._passes = 0
            grads = (each.reduced for each in self.gradients if each.reduced is not None)
            self._witness = next(((grad, grad._version) for grad in grads), None)
        elif 0 <= self._patience <= time.monotonic() - started:
            self._patience = max(self._patience / 10, _LEAST_PATIENCE_SECONDS)

    def _rounds_in(self, job: Job | None) -> Rounds | None:
        """None if there is nothing to do: no job, or a lone rank that neither checks nor holds."""
        if self._rounds is not None and self._rounds.job is not job:
            self._forget_job()
        if job and job.rendezvous.is_elastic and self._labelled_for != weakref.ref(job):
            # By first use, since a survivor may have made optimizers that a newcomer has not.
            self.label = self._next_label(_counts_of_job.setdefault(job, _Counts()))
            self._labelled_for = weakref.ref(job)
        if job is None or self.method.adasum:
            return None
        comm = self.method.comm_in(job)
        if self._rounds and (self._rounds.comm, self._rounds.epoch) != (comm, job.comms.epoch):
            self._rounds.settle()
            self._forget_plan()
        has_work_alone = job.settings.nan_check or job.settings.accumulated_steps > 1
        if self._rounds is None and comm and (comm.size > 1 or has_work_alone):
            self._rounds = Rounds(Origin(job, comm, self.label, self.method, self.course))
            self._patience = job.settings.timeout
        return self._rounds

    def _forget_plan(self) -> None:
        self._rounds = None
        for gradient in self.gradients:
            gradient.bucket = None

    def _forget_job(self) -> None:
        self._forget_plan()
        self.course.window = 1
        self.course.progress.choice = None  # the next job may have other hosts and settings
        for gradient in self.gradients:
            gradient.reduced = None

    def synchronize(self) -> None:
        """All ranks call this. Afterwards every gradient has been reduced, once."""
        job = current.job()
        if job.settings.carrying or job.settings.replays:
            self._require_sense(job)
        rounds = self._rounds_in(job)
        if rounds is None:
            return
        self._note_arrivals()
        if self._witness and self._witness[0]._version != self._witness[1]:
            # The program clips or unscales straight after backward. It relies on backward waiting,
            # however long a rank is busy, where a program written for Horovod may rely on it not.
            self._patience = -1.0
        self._witness = None
        for gradient in self.gradients if self.method.shards else ():
            scattering.follow_replacement(gradient, rounds.comm)
        for gradient in self.gradients:
            if gradient.parameter.grad is not gradient.reduced and not (
                gradient.bucket and gradient.bucket.is_working_on(gradient.parameter.grad)
            ):
                gradient.fresh = True
        while not rounds.close(self.gradients):
            pass
        self._passes = 0

    def gather(self) -> None:
        """After `synchronize()`: makes the gradients whole of which each rank has a stretch."""
        if self.method.shards and self._rounds:
            scattering.gather(self.gradients, f"{self.label}.gradients", self._rounds.comm)

    def _require_sense(self, job: Job) -> None:
        self.method.require_sense(job.settings)
        for gradient, claim in self._claims.items() if job.settings.carrying else ():
            if not claim.is_newest:
                raise SettingsError(
                    f"{job.settings.carrying[0]} cannot go with a parameter in two optimizers, "
                    f"each of which would carry its gradient over: {gradient.name!r}"
                )

    @property
    def holds(self) -> bool:
        """After `synchronize()`: whether this step is to leave the weights alone."""
        return self.course.holds

    def may_hold(self) -> bool:
        """The same, before the step's gradients are there."""
        job = current.job()
        rounds = self._rounds_in(job) if job.settings.accumulated_steps > 1 else None
        return rounds is not None and (self.course.holds or not rounds.knows_progress)

    def note_unscaled(self) -> None:
        self.course.known_scale = 1.0

    def note_scale(self, scale: torch.Tensor | None) -> None:
        """What GradScaler tells a fused optimizer. No pass shows it for gradients set by hand."""
        if scale is not None and self.course.known_scale is None:
            self.course.known_scale = float(scale)

    def forget_dropped(self) -> None:
        self.course.forget_dropped(self.gradients)

    def note_step(self) -> None:
        """The optimizer has stepped, or has held the gradients."""
        self.course.note_step(self.gradients)

    def settle(self) -> None:
        """Lets the user touch the gradients, even after a backward pass that raised."""
        if self._rounds is not None and self._rounds.job is current.running():
            self._rounds.settle()

    def check_finite(self) -> None:
        if self._rounds is not None and self._rounds.job.settings.nan_check:
            nan_check.raise_if_not_finite(self.label, self.gradients, self._rounds.comm)

    def abandon_step(self) -> None:
        """The job has ended in the middle of one, and its gradients are dropped."""
        self._note_arrivals()
        self._forget_job()
        self.reset()
        self.course.is_spoiled = False
        for gradient in self.gradients:
            gradient.fresh, gradient.result_is_finite = False, True

    def reset(self) -> None:
        """The gradients have been used or zeroed: whatever `.grad` holds next is new."""
        self._passes = 0
        self._witness = None
        self.course.forget_step(self.gradients)
        for gradient in self.gradients:
            gradient.reduced = None
