"""Which links are measured, and when: many at once to find suspects, and then those alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from perseus.check import slow_links
from perseus.check.slow_links import Figures, Link, Metric, Suspect

MOST_ROUNDS = 15
MOST_TRIALS = 12
_VOTES_NEEDED = 2

# Measures links that share no host, all at once.
Measure = Callable[[Metric, Sequence[Link]], Figures]


@dataclasses.dataclass(frozen=True)
class Survey:
    figures: Figures  # the best of each link
    usual: float
    slow: list[Suspect]
    untried: list[Suspect]  # beyond MOST_TRIALS


def rounds(hosts: int) -> list[list[Link]]:
    """A round-robin tournament. If that is too long, rounds from all over it, so that each host
    meets both near and far ones.
    """
    circle = hosts - 1 + hosts % 2  # an odd number of seats; a host beyond it meets the odd one out
    count = min(circle, MOST_ROUNDS)
    schedule = []
    for odd_one in (index * circle // count for index in range(count)):
        facing = ((seat, (2 * odd_one - seat) % circle) for seat in range(circle))
        pairs = [(one, other) for one, other in facing if one < other]
        schedule.append(pairs + [(odd_one, circle)] * (circle < hosts))
    return schedule


def run(metric: Metric, hosts: int, measure: Measure) -> Survey:
    """Every rank runs this, and takes the same turns since `measure` gives all the same figures."""
    figures: dict[Link, float] = {}
    for pairs in rounds(hosts):
        figures.update(measure(metric, pairs))
        if metric is Metric.BANDWIDTH:
            figures.update(measure(metric, [(other, one) for one, other in pairs]))

    reference = slow_links.usual_link(metric, figures)
    # A link may be faster alone than any in the rounds, so such figures do not change the usual.
    usual, best = figures[reference], dict(figures)

    def alone(link: Link) -> float:
        return measure(metric, [link])[link]

    def stays_slow(link: Link) -> bool:
        """In turns with a usual link, so that what slows all links for a while slows both."""
        votes: list[bool] = []
        while max(votes.count(True), votes.count(False)) < _VOTES_NEEDED:
            best[link] = metric.best([best[link], alone(link)])
            if not metric.is_slow(best[link], usual):
                return False
            votes.append(metric.is_slow(best[link], alone(reference)))
        return votes[-1]

    # A host is tried by its least slow link. If that is cleared, its others are lone suspects.
    trials: dict[Link, bool] = {}
    while True:
        cleared = [link for link, is_slow in trials.items() if not is_slow]
        suspects = slow_links.suspects(metric, figures, cleared)
        untried = [each for each in suspects if each.links[0] not in trials]
        if not untried or len(trials) == MOST_TRIALS:
            return Survey(best, usual, [x for x in suspects if x.links[0] in trials], untried)
        link = untried[0].links[0]
        trials[link] = stays_slow(link)
