"""The options of a pickled optimizer of format 1."""

from __future__ import annotations

from typing import Any

from perseus.settings import Wire


class Method:
    predivide: float
    wire: Wire | None
    compressor: Any
    sparse_as_dense: bool
    ranks: tuple[int, ...] | None = None  # the oldest pickles lack it
