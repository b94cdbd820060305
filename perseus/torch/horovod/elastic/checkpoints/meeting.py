"""How the ranks pool what each sees of the folder, so that no file system has to be shared."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any, TypeVar

from perseus.errors import CheckpointError
from perseus.runtime import current
from perseus.torch.horovod.elastic.checkpoints.folder import Folder
from perseus.torch.ops import objects

_T = TypeVar("_T")

# A job that has just been stopped may still be on its way out.
_LOCK_SECONDS = 10.0


def everyones(value: _T) -> list[_T]:
    return list(objects.allgather_object(value, "checkpoints", current.world()).values())


def done_by(rank: int, action: Callable[[], _T]) -> _T:
    value = action() if rank == current.job().placement.rank else None
    return objects.broadcast_object(value, rank, "checkpoints")  # type: ignore[no-any-return]


def say(level: Callable[[str], None], line: str) -> None:
    if current.job().placement.rank == 0:
        level(f"perseus: {line}")


def on_this_host(path: os.PathLike[str]) -> str:
    job = current.job()
    return f"{path} on host {job.host_labels[job.placement.rank]}"


@dataclasses.dataclass
class View:
    numbers: list[int]
    is_writable: bool


def survey(folder: Folder | None) -> dict[int, View]:
    """By rank, of those that have been given a folder."""
    own = folder and View(folder.numbers(), os.access(folder.path, os.W_OK))
    return {rank: view for rank, view in enumerate(everyones(own)) if view}


def numbers_in(views: dict[int, View]) -> list[int]:
    """The newest first."""
    return sorted({number for view in views.values() for number in view.numbers}, reverse=True)


def choose_writer(folder: Any, is_reset: bool) -> tuple[int, str]:
    """With the reason, if no rank can write. Checkpoints stay together where they can."""

    def open_folder() -> tuple[str, bool]:
        place = on_this_host(folder.path)
        try:
            folder.prepare()
            # After a reset it may be a lost worker of this very job that still has the lock.
            is_free = folder.lock(0 if is_reset else _LOCK_SECONDS) or is_reset
        except OSError as error:
            return f"cannot write to {place}: {error.strerror}", False
        return ("" if is_free else f"another job is using {place}"), not is_free

    def preference(rank: int) -> tuple[int, bool]:
        return -max(views[rank].numbers, default=0), not views[rank].is_writable

    views = survey(folder)
    ranks, problems = sorted(views, key=preference), []
    for rank in ranks:
        problem, is_taken = done_by(rank, open_folder)
        if is_taken:
            raise CheckpointError(f"{problem}; give each job a PERSEUS_CHECKPOINT_DIR of its own")
        if not problem:
            return rank, ""
        problems.append(problem)
    return ranks[0], problems[0]
