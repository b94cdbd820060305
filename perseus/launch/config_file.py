"""Reads a config file's YAML, within limits. What its keys mean is in tuning.py."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from perseus.launch import bounds
from perseus.quoting import shorten

# What a web page makes of the spaces before a key, and of the one after it.
_NO_BREAK_SPACE = "\u00a0".encode()
_UP_TO_A_VALUE = re.compile(rb"(?m)^(?: |%b)*(?:\w+:(?:%b)*)?" % ((_NO_BREAK_SPACE,) * 2))


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Leaves values as text, so that each is parsed as its flag's is."""


for _kind in ("bool", "int", "float", "timestamp", "binary"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_scalar)


def _require_small(data: bytes) -> None:
    """Goes by the parser's events, since building the values is what would not end."""
    total = 0
    unclosed: list[tuple[str | None, int]] = []  # each with its anchor, and the total before it
    sizes: dict[str | None, int] = {}  # by anchor
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise ValueError("an alias is inside its own anchor")
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, total))
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
        if len(unclosed) > bounds.DEEPEST_CONFIG:
            raise ValueError(f"it is nested more than {bounds.DEEPEST_CONFIG} deep")
        if total > bounds.MOST_CONFIG_VALUES:
            most = bounds.MOST_CONFIG_VALUES
            raise ValueError(f"it has over {most} keys and values, with its aliases written out")


def _flatten(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and not prefix:
            yield from _flatten(value, f"{shorten(str(key))}.")
        elif value is not None:
            yield prefix + shorten(str(key)), value


def read(path: str, what: str) -> dict[str, Any]:
    """By key, such as "params.cycle_time_ms"."""
    data = bounds.read_file(path, what, bounds.LARGEST_CONFIG)
    data = _UP_TO_A_VALUE.sub(lambda found: found[0].replace(_NO_BREAK_SPACE, b" "), data)
    try:
        _require_small(data)
        config = yaml.load(data, _Loader) or {}
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        words = ", ".join(filter(None, (error.context, error.problem)))
        raise ValueError(f"cannot read {what}{line}: {shorten(words, 200)}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        words = str(error).partition("\n")[0]
        raise ValueError(f"cannot read {what}: {shorten(words)}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{what} is not a mapping of sections")
    return dict(_flatten(config))
