"""Which torch this is."""

from __future__ import annotations

import torch


def is_before(major: int, minor: int) -> bool:
    """A pre-release such as 2.7.0a0 counts as 2.7, unlike in torch's own comparison."""
    return tuple(map(int, torch.__version__.split(".")[:2])) < (major, minor)
