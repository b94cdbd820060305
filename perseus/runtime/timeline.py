"""A job's timeline. Rank 0 writes the file, with its own events or with those of all ranks."""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Union

from perseus import _core, settings
from perseus.formats import located
from perseus.runtime import paths

AnyPath = Union[str, "os.PathLike[str]"]

# What has more events to add, once there is a timeline.
start_listeners: list[Callable[[], object]] = []
_started: weakref.WeakSet[Timeline] = weakref.WeakSet()


def require_writable(path: AnyPath) -> None:
    open(path, "ab").close()


def asked_for(chosen: settings.Settings, rank: int) -> tuple[str, bool] | None:
    """The file that this rank's variables name, and whether it is to cover all ranks."""
    field = "timeline_of_all" if chosen.timeline_of_all else "timeline"
    path, found = getattr(chosen, field), None
    if path not in ("", "DYNAMIC"):
        with paths.trying(settings.variable_of(field), path):  # any rank may be 0 after a reset
            if rank == 0:
                require_writable(located(path))
                found = located(path), field == "timeline_of_all"
    return found


class Timeline:
    def __init__(
        self, engine: _core.Engine, describe_job: Callable[[], Mapping[str, object]]
    ) -> None:
        self.core, self._describe_job = engine.timeline(), describe_job
        self._process_id = os.getpid()
        self._path: str | None = None

    def start(self, path: AnyPath, marks_cycles: bool, has_all_ranks: bool = False) -> None:
        """On rank 0. It takes the place of an earlier one, unless it fails."""
        if self._path == os.path.abspath(path) and self.core.is_on():
            return
        require_writable(path)
        for each in _own_timelines():  # another job of this process may have the same file
            if each is self or each._path == os.path.abspath(path):
                each.stop()
        with open(path, "wb") as file:
            job = json.dumps(self._describe_job())
            self.core.start(file.fileno(), job, has_all_ranks, marks_cycles)
        self._path = os.path.abspath(path)
        self._note_start()

    def take_part(self, marks_cycles: bool) -> None:
        """On the other ranks, once rank 0 has started one for all."""
        self.core.start(-1, "", True, marks_cycles)
        self._note_start()

    def _note_start(self) -> None:
        _started.add(self)
        for listener in start_listeners:
            listener()

    def stop(self) -> None:
        self.core.stop()
        self._path = None
        _started.discard(self)


def _own_timelines() -> list[Timeline]:
    return [each for each in _started if each._process_id == os.getpid()] if _started else []


def recording() -> list[_core.Timeline]:
    return [each.core for each in _own_timelines() if each.core.is_on()]


def end_step(number: int) -> None:
    for each in recording():
        each.end_step(number)
