"""Decides with the other ranks which commits go to disk, and when SIGTERM ends the training."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import itertools
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from perseus import log
from perseus.errors import CheckpointError, HorovodInternalError, HostsUpdatedInterrupt
from perseus.runtime import current, elastic, termination
from perseus.torch.compat import data_loader
from perseus.torch.horovod.elastic import base
from perseus.torch.horovod.elastic.checkpoints import meeting, resuming, sections
from perseus.torch.horovod.elastic.checkpoints.contents import Contents
from perseus.torch.horovod.elastic.checkpoints.folder import Folder
from perseus.torch.horovod.elastic.checkpoints.writer import Series, Writer
from perseus.torch.ops import collectives
from perseus.torch.ops.handles import Handle
from perseus.torch.ops.options import MAXIMUM

_indices: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)  # by folder


class _LastCommit(enum.Enum):
    IN_MEMORY = enum.auto()
    HANDED_OVER = enum.auto()  # only the writer knows what has come of it
    ON_DISK = enum.auto()


def series_of(state: Any) -> Series | None:
    """All ranks call this, and get rank 0's. None unless some rank has a folder."""
    folder = current.job().settings.checkpoint_dir
    if not any(meeting.everyones(bool(folder))):
        return None
    if not hasattr(state, "_series"):
        state._series = Series(next(_indices[folder]))
    series = state._series = meeting.done_by(0, lambda: state._series)
    return series  # type: ignore[no-any-return]


def _on_any_rank(is_so: bool) -> bool:
    told = torch.tensor([int(is_so)], device="cpu")
    return bool(collectives.allreduce(told, "checkpoint's end", MAXIMUM, wait=True).result())


class Checkpointer:
    """For one call of a function that `run` has decorated."""

    def __init__(self, state: Any, series: Series, cleanup: contextlib.ExitStack) -> None:
        self._job, self._state, self._series = current.job(), state, series
        self._contents = Contents(state)
        path = self._job.settings.checkpoint_dir
        self._folder = Folder(Path(path), series.index) if path else None
        self._writer = Writer(self._folder) if self._folder else None
        self._writers_rank: int | None = None
        self._sent: Handle | None = None
        self._last, self._saved_at = _LastCommit.ON_DISK, time.monotonic()
        self._is_committing = self._is_half_saved = self._is_reset = self._has_warned = False
        cleanup.enter_context(termination.deferring())
        cleanup.enter_context(base.observing(state, self))
        if self._folder:
            cleanup.callback(self._folder.unlock)
        cleanup.callback(self.settle)
        data_loader.shield_workers()
        for doubt in self._contents.doubts:
            meeting.say(log.warning, f"warning: {doubt}")

    def sync(self, series: Series) -> None:
        """In place of the state's own. A state that a job holds is never replaced from disk."""
        if not self._meet(series):
            self._state.sync()

    def _meet(self, series: Series) -> bool:
        """Chooses the writer among this job's ranks. Returns whether the state has been resumed."""
        self.settle()
        self._job, self._series, folder = current.job(), series, self._folder
        self._is_reset = any(meeting.everyones(self._writers_rank is not None))
        self._writers_rank, problem = meeting.choose_writer(folder, self._is_reset)
        views = meeting.survey(folder)  # only now, since another job may have had the lock
        numbers = meeting.numbers_in(views)
        series.number = max([series.number, *numbers])
        found = None if series.has_resumed else resuming.fetch_newest(folder, views)
        if problem and not (found or series.has_resumed):
            raise CheckpointError(f"PERSEUS_CHECKPOINT_DIR is of no use: {problem}")
        if problem:
            meeting.say(log.warning, f"warning: {problem}")
        if found:
            found.resume(self._state, self._contents)
            series.run = found.header["run"]
            series.damaged = frozenset(each for each in numbers if each > found.number)
        if not (found or series.has_resumed):
            self._saved_at = -math.inf  # so that trouble with the disk shows at the first commit
        if folder and self._is_writer:
            folder.remove_drafts()
        elif folder:
            folder.unlock()
        return found is not None

    def note_start(self) -> None:
        """Only now is the state's copy in memory one of the job's."""
        if self._series.has_resumed and self._is_reset:
            self._last = _LastCommit.IN_MEMORY  # the writer may have been lost in its work
        self._series.has_resumed = True

    @property
    def _is_writer(self) -> bool:
        return self._job.placement.rank == self._writers_rank

    @contextlib.contextmanager
    def saving(self, is_commit: bool) -> Iterator[None]:
        if is_commit and current.job() is not self._job:  # another state's function had a reset
            self._meet(self._series)
        self._is_half_saved = True
        try:
            yield
        except HorovodInternalError:  # a state's collectives come before any of its copies
            self._is_half_saved = False
            raise
        self._contents.note_save()
        if not self._has_warned and (key := self._contents.change_of_model()):
            self._has_warned = True
            meeting.say(
                log.warning,
                f"warning: {key!r} has changed in training, so a program that starts as this one "
                "did cannot resume from the checkpoints to come",
            )
        self._is_half_saved, self._is_committing = False, is_commit
        if is_commit:
            self._last = _LastCommit.IN_MEMORY

    def votes(self) -> list[int]:
        """Whether to save, and whether to stop. Only the writer's clock counts."""
        is_commit, self._is_committing = self._is_committing, False
        is_due = (
            self._is_writer
            and self._writer is not None
            and self._writer.is_idle
            and time.monotonic() - self._saved_at >= self._job.settings.checkpoint_seconds
        )
        return [is_commit and is_due, is_commit and termination.is_pending()]

    def act(self, votes: Sequence[int]) -> None:
        """On the greatest of all ranks' votes."""
        is_due, stops = votes
        if stops:
            self.flush()
            if elastic.worker():  # those that have had the signal leave in place of regrouping
                raise HostsUpdatedInterrupt(skip_sync=True)
            self.leave(self._last is _LastCommit.ON_DISK)
        if is_due:
            self._hand_over()

    def _hand_over(self) -> None:
        assert self._writers_rank is not None
        self.settle()  # the writer is idle, but this rank's last send may have yet to end
        self._sent = sections.send(self._contents, self._job, self._writers_rank)
        self._series.number += 1
        self._last, self._saved_at = _LastCommit.HANDED_OVER, time.monotonic()
        if self._writer and self._is_writer:
            make = functools.partial(sections.Outgoing, self._contents, self._job, self._sent)
            self._writer.start(self._series, make, may_be_taken=False)

    def settle(self) -> None:
        """Waits for what is under way."""
        if self._writer:
            self._writer.wait()
        sent, self._sent = self._sent, None
        with contextlib.suppress(HorovodInternalError):
            if sent:
                sent.wait_passively()

    def _is_missing(self) -> bool:
        self.settle()
        has_failed = self._is_writer and self._writer is not None and bool(self._writer.problem)
        is_lost = has_failed and self._last is _LastCommit.HANDED_OVER
        return _on_any_rank(is_lost or self._last is _LastCommit.IN_MEMORY)

    def flush(self) -> None:
        """All ranks call this, and wait for the write: a launcher may end all when one exits."""
        if self._is_missing():
            self._hand_over()
            if self._is_missing():
                return
        self._last = _LastCommit.ON_DISK

    def finish(self) -> None:
        """The function has returned, so a worker that is lost now causes no reset."""
        with contextlib.suppress(HorovodInternalError):
            if current.running() is self._job:
                return self.flush()
        self.save_alone()

    def save_alone(self) -> bool | None:
        """For when the others cannot be reached. Of the ranks that share a folder, one writes.

        Returns whether the last commit is on disk, or None if that is up to other ranks.
        """
        self.settle()
        writer, series = self._writer, self._series
        if self._last is _LastCommit.ON_DISK:
            return True
        if not (writer and (self._is_writer or os.access(writer.folder.path, os.W_OK))):
            return None
        if self._last is _LastCommit.HANDED_OVER and writer.folder.file(series.number).exists():
            return True
        if self._is_half_saved:
            return False
        series.number += 1
        make = functools.partial(sections.Outgoing, self._contents, self._job, None)
        writer.start(series, make, may_be_taken=True)
        writer.wait()
        return not writer.problem

    def leave(self, is_saved: bool | None) -> NoReturn:
        if self._is_writer and is_saved and self._folder:
            log.info(f"perseus: stopping on SIGTERM; the last commit is in {self._folder.path}")
        termination.leave(is_saved)
