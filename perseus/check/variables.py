"""The settings that an environment puts in force, and the variables in it that have no effect."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any

from perseus import settings
from perseus.check.finding import Finding, problem
from perseus.errors import SettingsError


def _in_words(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return value.name.lower().replace("_", "-")
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, tuple):
        value = ",".join(map(str, value))
    if value is None or value == "":
        return "unset"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def in_force(environment: Mapping[str, str]) -> Iterator[Finding]:
    """Reports every bad value, where `init()` stops at the first."""
    fields = [field for field in dataclasses.fields(settings.Settings) if field.metadata]
    valid = dict(environment)
    complaints = {}
    for field in fields:
        try:
            settings.read_one(environment, field.name)
        except SettingsError as error:
            complaints[field.name] = str(error)
            valid.pop(settings.variable_of(field.name), None)
    try:
        values = settings.read(valid)
    except SettingsError as error:
        yield problem("settings", str(error))
        return
    for field in fields:
        variable, value = settings.variable_of(field.name), getattr(values, field.name)
        if field.name in complaints:
            yield problem(variable, complaints[field.name].removeprefix(f"{variable} "))
        elif field.name in values.given:
            yield Finding(variable, f"{_in_words(value)} (set to {values.given[field.name]!r})")
        else:
            origin = "default" if value == field.default else "from another variable"
            yield Finding(variable, f"{_in_words(value)} ({origin})")


def unknown(environment: Mapping[str, str]) -> Iterator[Finding]:
    for name in settings.unknown_names(environment):
        text = settings.about_unknown(name).removeprefix(f"{name} ")
        # Ours is a slip of the pen. Images that once had Horovod are full of the others.
        yield Finding(name, text, is_problem=name.startswith("PERSEUS_"))
