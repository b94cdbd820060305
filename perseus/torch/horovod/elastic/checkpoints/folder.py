"""The checkpoints of one state in a folder. No file of another name is ever touched."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import torch

from perseus.errors import CheckpointError
from perseus.torch.horovod.elastic.checkpoints import files

_KEPT = 2
_DRAFT = ".tmp"
_POLL_SECONDS = 0.05

_locks: dict[Path, int] = {}  # this process's, with their descriptors


def _drop_inherited_locks() -> None:
    """Or a data loader's worker that outlives the job would keep the next one out."""
    while _locks:
        os.close(_locks.popitem()[1])


os.register_at_fork(after_in_child=_drop_inherited_locks)


class Folder:
    def __init__(self, path: Path, series: int) -> None:
        self.path, self._prefix = path, f"state{series}-"
        self._has_lock = False

    def file(self, number: int) -> Path:
        return self.path / f"{self._prefix}{number:08}.ckpt"

    def numbers(self, suffix: str = "") -> list[int]:
        """The newest first. A folder that cannot be listed has none."""
        pattern = re.compile(rf"{self._prefix}(\d{{8}}|[1-9]\d{{8,}})\.ckpt{re.escape(suffix)}")
        try:
            found = map(pattern.fullmatch, os.listdir(self.path))
        except OSError:
            return []
        return sorted((int(each[1]) for each in found if each), reverse=True)

    def prepare(self) -> None:
        """Raises OSError unless checkpoints can go there."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except FileExistsError:
            raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
        if not os.access(self.path, os.R_OK | os.W_OK | os.X_OK):
            code = errno.EROFS if os.statvfs(self.path).f_flag & os.ST_RDONLY else errno.EACCES
            raise OSError(code, os.strerror(code))

    def lock(self, seconds: float) -> bool:
        """False if another process holds it for that long. Not every file system has locks."""
        if self.path in _locks:
            return True
        deadline = time.monotonic() + seconds
        with contextlib.ExitStack() as on_failure:
            fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            on_failure.callback(os.close, fd)
            while not _try_to_lock(fd):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(_POLL_SECONDS)
            on_failure.pop_all()
        _locks[self.path], self._has_lock = fd, True
        return True

    def unlock(self) -> None:
        if self._has_lock and self.path in _locks:
            os.close(_locks.pop(self.path))
        self._has_lock = False

    def write(self, number: int, header: files.Header, pieces: Iterable[torch.Tensor]) -> None:
        """It appears whole or not at all. Raises FileExistsError if the number is taken."""
        final = self.file(number)
        draft = Path(f"{final}{_DRAFT}")
        self.prepare()
        self.lock(0)  # an earlier writer of this job may have held it when this one was chosen
        with contextlib.ExitStack() as on_failure:
            with draft.open("xb") as file:
                on_failure.callback(_remove, draft)
                if final.exists():
                    raise FileExistsError(errno.EEXIST, "another process has written it")
                files.write(file.fileno(), header, pieces)
            draft.rename(final)
            on_failure.pop_all()
        with contextlib.suppress(OSError):  # not every file system can sync a folder
            fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def remove_drafts(self) -> None:
        for number in self.numbers(_DRAFT):
            _remove(Path(f"{self.file(number)}{_DRAFT}"))

    def prune(self, run: str, damaged: Collection[int]) -> None:
        """Removes what is older than this run's last two whole ones."""
        whole = 0
        for number, is_whole in self._of_run(run):
            if whole >= _KEPT:
                _remove(self.file(number))
            whole += is_whole and number not in damaged

    def _of_run(self, run: str) -> Iterator[tuple[int, bool]]:
        """With those that are too damaged to tell."""
        for number in self.numbers():
            try:
                if files.read_header(self.file(number))["run"] == run:
                    yield number, True
            except files.DamagedError:
                yield number, False
            except (OSError, CheckpointError):
                pass


def _try_to_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
