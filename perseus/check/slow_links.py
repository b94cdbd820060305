"""Judges the figures of links: which are slow beside the others, and whether a host is to blame."""

from __future__ import annotations

import collections
import dataclasses
import enum
import itertools
from collections.abc import Collection, Iterable, Mapping

Link = tuple[int, int]  # from one host to another, by their numbers
Figures = Mapping[Link, float]

_BANDWIDTH_RATIO = 2
_ROUND_TRIP_RATIO = 3
_ROUND_TRIP_MARGIN = 0.0005  # seconds; a switch more, or a thread that wakes late, is no fault
_USUAL_AMONG = 6


class Metric(enum.Enum):
    ROUND_TRIP = "round trip"  # seconds, with one figure for a pair of hosts
    BANDWIDTH = "bandwidth"  # bits a second, with a figure for each direction

    def badness(self, figure: float) -> float:
        return figure if self is Metric.ROUND_TRIP else 1 / figure

    def best(self, figures: Iterable[float]) -> float:
        return min(figures, key=self.badness)

    def is_slow(self, figure: float, usual: float) -> bool:
        if self is Metric.BANDWIDTH:
            return figure * _BANDWIDTH_RATIO < usual
        return figure > max(usual * _ROUND_TRIP_RATIO, usual + _ROUND_TRIP_MARGIN)

    def ends(self) -> list[tuple[int, ...]]:
        """The places in a link at which a host can be slow by itself: it may only send slowly."""
        return [(0, 1)] if self is Metric.ROUND_TRIP else [(0,), (1,)]


@dataclasses.dataclass(frozen=True)
class Suspect:
    """One slow link, or all the links of a host in one direction, from the least slow on."""

    links: tuple[Link, ...]
    host: int | None = None


def usual_link(metric: Metric, figures: Figures) -> Link:
    """The last of the best sixth. The median will not do: one slow host of three is on most links,
    and two of four are on all but a sixth.
    """
    ranking = sorted(figures, key=lambda link: metric.badness(figures[link]))
    return ranking[(len(ranking) - 1) // _USUAL_AMONG]


def suspects(metric: Metric, figures: Figures, cleared: Collection[Link] = ()) -> list[Suspect]:
    """The slowest come first."""

    def badness(link: Link) -> float:
        return metric.badness(figures[link])

    usual = figures[usual_link(metric, figures)]
    slow = {link for link in figures if metric.is_slow(figures[link], usual)}.difference(cleared)
    found = []
    for places in metric.ends():
        links_of = collections.defaultdict(list)
        for link, place in itertools.product(figures, places):
            links_of[link[place]].append(link)
        for host, own in links_of.items():
            if len(own) > 1 and slow.issuperset(own):
                found.append(Suspect(tuple(sorted(own, key=badness)), host))
    lone = slow.difference(*(each.links for each in found))
    found += [Suspect((link,)) for link in sorted(lone)]
    return sorted(found, key=lambda each: -badness(each.links[0]))
