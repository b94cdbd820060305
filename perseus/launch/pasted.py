"""Splits a command line into options and command, and mends options that a web page has typeset."""

from __future__ import annotations

import argparse
import collections
import re
from collections.abc import Sequence

from perseus.quoting import quote

_DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\ufe58\ufe63\uff0d"
_TO_ASCII = {
    **dict.fromkeys(map(ord, _DASHES), "-"),
    **dict.fromkeys(map(ord, "\u200b\ufeff\u00ad")),
}
_NO_BREAK_SPACE = "[\u00a0\u202f]+"


def _find(parser: argparse.ArgumentParser, name: str) -> tuple[str, argparse.Action] | None:
    """However many dashes it has. Like horovodrun, this takes the unique start of an option."""
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    bare = name.lstrip("-")
    flags = [flag for flag in actions if flag.lstrip("-") == bare]
    flags = flags or [flag for flag in actions if flag.startswith(name)]
    return (flags[0], actions[flags[0]]) if len({actions[flag] for flag in flags}) == 1 else None


def split(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The command, and the values of options, are left as they are."""
    options: list[str] = []
    rest = collections.deque(arguments)
    while rest and rest[0].translate(_TO_ASCII).lstrip().startswith("-"):
        word, *glued = filter(None, re.split(_NO_BREAK_SPACE, rest.popleft()))
        rest.extendleft(reversed(glued))
        name, has_value, value = word.partition("=")
        name = name.translate(_TO_ASCII).strip()
        if not name.strip("-"):
            break
        found = _find(parser, name)
        if found is None and name[:2] in ("-H", "-p", "-i"):
            options.append(word)  # with its value attached
        elif found is None:
            parser.error(f"unknown or ambiguous option {quote(word)}")
        elif has_value:
            options.append(f"{found[0]}={value}")
        elif found[1].nargs is None and rest:
            options.append(f"{found[0]}={rest.popleft()}")  # the value may start with a dash
        else:
            count = found[1].nargs if isinstance(found[1].nargs, int) else 0
            options += [found[0], *(rest.popleft() for _ in range(min(count, len(rest))))]
    return options, list(rest)
