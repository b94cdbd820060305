"""What a variable accepts, in words and as a parser."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import math
import os
from collections.abc import Callable, Iterator
from typing import Any


@dataclasses.dataclass(frozen=True)
class Format:
    accepts: str
    parse: Callable[[str], Any]  # raises ValueError


_TRUTH = {"1": 1, "true": 1, "on": 1, "yes": 1, "0": 0, "false": 0, "off": 0, "no": 0}


def switch(accepts: str, kind: Callable[[int], Any]) -> Format:
    def parse(text: str) -> Any:
        if text.lower() not in _TRUTH:
            raise ValueError(text)
        return kind(_TRUTH[text.lower()])

    return Format(accepts, parse)


def integer(low: int, high: int) -> Format:
    def parse(text: str) -> int:
        if not low <= int(text) <= high:
            raise ValueError(text)
        return int(text)

    return Format(f"a whole number from {low} to {high}", parse)


def number(low: float, high: float) -> Format:
    def parse(text: str) -> float:
        if math.isnan(float(text)) or not low <= float(text) <= high:
            raise ValueError(text)
        return float(text)

    return Format(f"a number from {low:g} to {high:g}", parse)


def one_of(*numbers: int) -> Format:
    def parse(text: str) -> int:
        return numbers[numbers.index(int(text))]

    return Format(", ".join(map(str, numbers)), parse)


def _parse_names(text: str) -> tuple[str, ...]:
    names = tuple(text.replace(",", " ").split())
    if not names:
        raise ValueError(text)
    return names


def choice(kind: type[enum.Enum]) -> Format:
    def parse(text: str) -> enum.Enum:
        if text.upper() not in kind.__members__:
            raise ValueError(text)
        return kind[text.upper()]

    *most, last = map(str.lower, kind.__members__)
    return Format(f"{', '.join(most)} or {last}", parse)


_bases = [""]  # the last is the folder that relative paths start from, or "" for the current one


@contextlib.contextmanager
def paths_from(folder: str) -> Iterator[None]:
    """For all threads, and without changing the current folder."""
    _bases.append(folder)
    try:
        yield
    finally:
        _bases.pop()


def located(path: str) -> str:
    return os.path.join(_bases[-1], path)


def _parse_file(text: str) -> str:
    if not os.path.isfile(located(text)):
        raise ValueError(text)
    return os.path.abspath(located(text))


def or_word(form: Format, word: str) -> Format:
    return Format(
        f"{form.accepts}, or {word}",
        lambda text: word if text.lower() == word else form.parse(text),
    )


def numbered(accepts: str, *values: Any) -> Format:
    """For 0, 1, 2 and so on. The words of a switch stand for the first two."""

    def parse(text: str) -> Any:
        return values[integer(0, len(values) - 1).parse(str(_TRUTH.get(text.lower(), text)))]

    return Format(accepts, parse)


FLAG = switch("0 or 1 (or true/false, on/off, yes/no)", bool)
INTERFACES = Format("interface names, separated by commas", _parse_names)
SECONDS = number(0, 1e9)
FOLDER = Format("a path", lambda text: os.path.abspath(located(os.path.expanduser(text))))
PATH = Format("the path of a file that exists", _parse_file)
