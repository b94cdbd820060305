"""Each rank describes its installation and its settings, and the report shows where they differ."""

from __future__ import annotations

import dataclasses
import os
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import perseus
from perseus import settings
from perseus.check import variables
from perseus.check.finding import Finding, problem
from perseus.errors import SettingsError
from perseus.quoting import first_few, printable

Card = dict[str, Any]  # it travels as JSON, perhaps between two versions of Perseus


def describe(host: str) -> Card:
    from perseus.check import machine

    versions = [
        Finding("Perseus", perseus.__version__),
        Finding("Python", platform.python_version()),
        *machine.versions(),
        *(each for each in machine.transports() if each.is_problem),
    ]
    in_force = list(variables.in_force(os.environ))
    shown = [each for each in in_force if each.is_problem or os.environ.get(each.subject)]
    is_valid = not any(each.is_problem for each in in_force)
    return {
        "host": printable(host),
        "version": perseus.__version__,
        "versions": list(map(dataclasses.astuple, versions)),
        "settings": list(map(dataclasses.astuple, [*shown, *variables.unknown(os.environ)])),
        "shared": settings.read(os.environ).shared_values() if is_valid else None,
        "gpus": machine.gpu_count() if machine.has_usable_gpu() else 0,
    }


def _merged(cards: Sequence[Card], part: str) -> Iterator[Finding]:
    """Says which hosts a finding is about, unless all ranks have made it."""
    hosts_of: dict[str, dict[Finding, list[str]]] = {}
    for card in cards:
        for finding in (Finding(*fields) for fields in card[part]):
            hosts_of.setdefault(finding.subject, {}).setdefault(finding, []).append(card["host"])
    for variants in hosts_of.values():
        for finding, hosts in variants.items():
            where = f"on {first_few(dict.fromkeys(hosts))}: " if len(hosts) < len(cards) else ""
            yield dataclasses.replace(finding, text=where + finding.text)


def have_one_version(cards: Sequence[Card]) -> bool:
    return len({card["version"] for card in cards}) == 1


def versions(cards: Sequence[Card]) -> Iterator[Finding]:
    yield from _merged(cards, "versions")
    if not have_one_version(cards):
        yield problem("Perseus", "all hosts must have the same version")


def have_valid_settings(cards: Sequence[Card]) -> bool:
    return all(card["shared"] for card in cards) and not _disagreement(cards)


def _disagreement(cards: Sequence[Card]) -> str:
    if have_one_version(cards) and all(card["shared"] for card in cards):
        try:
            settings.require_agreement([card["shared"] for card in cards])
        except SettingsError as error:
            return str(error)
    return ""


def given_settings(cards: Sequence[Card]) -> list[Finding]:
    findings = list(_merged(cards, "settings"))
    if complaint := _disagreement(cards):
        findings.append(problem("settings", complaint))
    return findings or [Finding("all", "at their defaults")]
