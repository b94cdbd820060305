"""Figures as people read them."""

from __future__ import annotations


def figure(value: float) -> str:
    """Three digits, or all that a large one has before the point."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def _scaled(value: float, units: tuple[str, ...]) -> str:
    power = sum(value >= 999.5 * 1000**each for each in range(len(units) - 1))
    return f"{figure(value / 1000**power) if power else round(value)} {units[power]}"


def duration(seconds: float) -> str:
    return f"{figure(seconds * 1000)} ms" if seconds < 10 else f"{figure(seconds)} s"


def size(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB"))


def bandwidth(count: float, seconds: float) -> str:
    return f"{size(count / seconds)}/s" if count and seconds > 0 else "-"


def link_rate(count: float, seconds: float) -> str:
    """In bits, as links are sold."""
    units = "bit/s", "kbit/s", "Mbit/s", "Gbit/s"
    return _scaled(8 * count / seconds, units) if count and seconds > 0 else "-"


def share(part: float, whole: float) -> str:
    return f"{part / whole if whole else 0:.0%}"
