"""The files in which a job describes itself: its metrics and its timeline."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from perseus import log
from perseus.errors import SettingsError

_accepted: set[tuple[str, str]] = set()


def path_for(given: str | os.PathLike[str], rank: int) -> Path:
    """Rank 0 keeps the name, unless that has a place for the rank."""
    if "{rank}" in (text := os.fsdecode(given)):
        return Path(text.replace("{rank}", str(rank))).absolute()
    path = Path(text).absolute()
    return path.parent / f"{path.stem}.rank{rank}{path.suffix}" if rank else path


@contextlib.contextmanager
def trying(variable: str, given: str) -> Iterator[None]:
    """A bad path stops a program's start. A full disk must not, nor any trouble at a reset."""
    try:
        yield
    except OSError as error:
        text = f"{variable} is {given!r}, which cannot be written: {error.strerror}"
        if (variable, given) not in _accepted and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise SettingsError(text) from None
        log.warning(f"perseus: {text}")
    _accepted.add((variable, given))
