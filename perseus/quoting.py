"""A message shows only a little of the input that it is about."""

from __future__ import annotations

import reprlib
from collections.abc import Collection

_LONGEST = 120
_MOST_NAMES = 8


def shorten(text: str, longest: int = _LONGEST) -> str:
    """Keeps both ends, since a path is told by its last part."""
    half = longest // 2
    return text if len(text) <= longest else f"{text[:half]}...{text[-half:]}"


def printable(text: str) -> str:
    """With nothing that a terminal would obey."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


class _Repr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to print a very long one."""
        return repr(x) if x.bit_length() <= 128 else "a number of over 38 digits"


def quote(value: object) -> str:
    """Like `repr`, whatever the value's size or depth."""
    brief = _Repr()
    brief.maxlevel, brief.maxstring = 2, _LONGEST
    return shorten(brief.repr(value))


def first_few(names: Collection[str]) -> str:
    more = len(names) - _MOST_NAMES
    shown = ", ".join(shorten(name, 64) for name in list(names)[:_MOST_NAMES])
    return f"{shown} and {more} more" if more > 0 else shown
