"""Runs the checks before each step of an optimizer whose gradients no reducer of Perseus's has."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from perseus._core import Kind
from perseus.runtime.job import Job
from perseus.torch.ddp import steps
from perseus.torch.ddp.backend import operations
from perseus.torch.ddp.backend.checks import sharing
from perseus.torch.ddp.backend.checks.non_finite import NanCheck
from perseus.torch.ddp.backend.membership import Membership
from perseus.torch.reducer.stragglers import Stopwatch, is_due

_SUMS = Kind.ALLREDUCE, Kind.REDUCESCATTER


class Checks:
    """There is one for the process, which lasts as long as a group that has it."""

    def __init__(self) -> None:
        self._groups: list[weakref.ref[Membership]] = []  # in the order in which they were made
        self._used: weakref.WeakSet[Membership] = weakref.WeakSet()  # since the last step
        # For each group, since a rank may also make steps without some of its groups.
        self._steps: weakref.WeakKeyDictionary[Membership, int] = weakref.WeakKeyDictionary()
        self._nan_check = NanCheck()
        self._stopwatches: weakref.WeakKeyDictionary[Job, Stopwatch] = weakref.WeakKeyDictionary()

    def add(self, group: Membership) -> None:
        if not (live := self._live_groups()):
            self._nan_check = NanCheck()
        self._groups = [weakref.ref(each) for each in (*live, group)]

    def _live_groups(self) -> list[Membership]:
        return [group for each in self._groups if (group := each()) and not group.has_ended]

    def note(self, group: Membership, kind: Kind, op: Any, inputs: Sequence[torch.Tensor]) -> None:
        """Of a collective that is about to start. A lone number is a loss or a norm."""
        if kind not in _SUMS or not operations.is_sum(op):
            return
        floats = [each for each in inputs if each.is_floating_point() or each.is_complex()]
        if sum(each.numel() for each in floats) > 1:
            self._used.add(group)
            if group.owner.job.settings.nan_check:
                self._nan_check.note_sum(group, kind, floats)

    def before_update(self, optimizer: Any) -> None:
        live = self._live_groups()
        used = [each for each in live if each in self._used]
        self._used.clear()
        self._steps.update({each: self._steps.get(each, 0) + 1 for each in used})
        for job in dict.fromkeys(each.owner.job for each in used):
            stopwatch = self._stopwatches.setdefault(job, Stopwatch())
            due = [x for x in used if x.owner.job is job and is_due(job, self._steps[x])]
            if stopwatch.lap(job, job.comms.world) and due:
                stopwatch.report(job, job.comms.world, functools.partial(_compare, due))
        if any(each.owner.job.settings.nan_check for each in live):
            self._nan_check.before_update(optimizer, used)


def _compare(groups: sharing.Groups, table: torch.Tensor) -> None:
    sharing.maximum(table, "check for slow ranks", groups)


@functools.cache
def _start() -> Checks:
    checks = Checks()
    steps.watch_other_optimizers(checks.before_update)
    return checks


def for_group(group: Membership) -> Checks | None:
    """None unless a check is asked for."""
    settings = group.owner.job.settings
    if not (settings.nan_check or settings.perf_check_steps):
        return None
    _start().add(group)
    return _start()
