"""One name for files of which several ranks each write their own."""

from __future__ import annotations

import os
from pathlib import Path


def path_for(given: str | os.PathLike[str], rank: int) -> Path:
    """Rank 0 keeps the name, unless that has a place for the rank."""
    if "{rank}" in (text := os.fsdecode(given)):
        return Path(text.replace("{rank}", str(rank))).absolute()
    path = Path(text).absolute()
    return path.parent / f"{path.stem}.rank{rank}{path.suffix}" if rank else path
