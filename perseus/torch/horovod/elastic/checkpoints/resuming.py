"""Finds the newest whole checkpoint that any host can read, and loads it on all ranks."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch

from perseus import log
from perseus.errors import CheckpointError, HorovodInternalError
from perseus.runtime import current
from perseus.torch.horovod.elastic.checkpoints import files, meeting
from perseus.torch.horovod.elastic.checkpoints.contents import Contents
from perseus.torch.horovod.elastic.checkpoints.folder import Folder
from perseus.torch.horovod.elastic.checkpoints.sections import Incoming
from perseus.torch.ops import collectives


def _refusal(place: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"cannot resume from {place}: {reason}. It is left as it is; to start afresh, move it away "
        "or set PERSEUS_CHECKPOINT_DIR to another folder"
    )


@dataclasses.dataclass
class Found:
    number: int
    place: str
    header: files.Header
    incoming: Incoming

    def resume(self, state: Any, contents: Contents) -> None:
        """With the `sync` that starts any training function, since a subclass may need it."""
        differs_by_host = self._load(contents)
        if self.incoming.has_other_size:
            state.on_reset()
        state.sync()
        if differs_by_host:
            self._load(contents)
        meeting.say(log.info, f"resuming from {self.place}")
        if self.incoming.lacks_ranks:
            meeting.say(log.warning, "warning: that checkpoint has only one rank's residuals")

    def _load(self, contents: Contents) -> bool:
        """As `Incoming.load`, but an error on any rank is raised on all."""
        differs_by_host, problem = False, ""
        try:
            contents.require_fit(self.header["facts"])
            differs_by_host = self.incoming.load(contents)
        except HorovodInternalError:
            raise
        except CheckpointError as error:
            problem = str(error)
        except Exception as error:
            rank = current.job().placement.rank
            problem = f"loading it on rank {rank} raised {type(error).__name__}: {error}"
        if problem := next(filter(None, meeting.everyones(problem)), ""):
            raise _refusal(self.place, problem)
        return differs_by_host


def fetch_newest(folder: Any, views: dict[int, meeting.View]) -> Found | None:
    leaders = current.job().placement.leaders
    for number in meeting.numbers_in(views):
        holders = [rank for rank, view in views.items() if number in view.numbers]
        failures = []
        for rank in sorted({leaders[rank]: rank for rank in reversed(holders)}.values()):
            sections: list[torch.Tensor] = []
            place, told = meeting.done_by(rank, functools.partial(_read, folder, number, sections))
            if not isinstance(told, Exception):
                return Found(number, place, told, _share(told, sections, rank))
            failures.append((place, told))
        _skip(*min(failures, key=lambda each: isinstance(each[1], PermissionError)))
    if meeting.numbers_in(views):
        meeting.say(log.warning, "warning: no checkpoint is whole, so training starts afresh")
    return None


def _read(
    folder: Folder, number: int, sections: list[torch.Tensor]
) -> tuple[str, files.Header | Exception]:
    place = meeting.on_this_host(folder.file(number))
    try:
        header, sections[:] = files.read(folder.file(number))
    except Exception as error:
        return place, error
    return place, header


def _share(header: files.Header, sections: list[torch.Tensor], reader: int) -> Incoming:
    """One section at a time, so that only the reader has all ranks' residuals in its memory."""
    incoming = Incoming(header)
    for index, size in enumerate(header["sections"]):
        data = sections.pop(0) if sections else torch.empty(size, dtype=torch.uint8, device="cpu")
        if size:
            collectives.broadcast(data, reader, "checkpoint's section", in_place=True, wait=True)
            incoming.offer(index, data)
    return incoming


def _skip(place: str, error: Exception) -> None:
    """Raises if the file may well be whole: going on from an older one would end by removing it."""
    reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    if isinstance(error, PermissionError) or not isinstance(error, (files.DamagedError, OSError)):
        raise _refusal(place, reason)
    words = f"cannot be read: {reason}" if isinstance(error, OSError) else reason
    meeting.say(log.warning, f"warning: skipping the checkpoint {place}, which {words}")
