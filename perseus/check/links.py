"""The report's lines about the links between hosts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from perseus.check import survey
from perseus.check.finding import Finding, problem
from perseus.check.slow_links import Metric, Suspect
from perseus.transport.placement import count

_MOST_PAIRS_LISTED = 28  # those of 8 hosts
_UNITS = {
    Metric.ROUND_TRIP: {"s": 1, "ms": 1e-3, "µs": 1e-6},
    Metric.BANDWIDTH: {"Gbit/s": 1e9, "Mbit/s": 1e6, "kbit/s": 1e3},
}


def in_units(metric: Metric, figure: float) -> str:
    units, rounded = _UNITS[metric], float(f"{figure:.3g}")
    unit = next((name for name, size in units.items() if rounded >= size), list(units)[-1])
    return f"{rounded / units[unit]:.3g} {unit}"


def _place(metric: Metric, suspect: Suspect, names: Sequence[str]) -> str:
    others = f"{len(suspect.links)} other hosts"
    one, other = (
        names[host] if suspect.host in (None, host) else others for host in suspect.links[0]
    )
    if metric is Metric.BANDWIDTH:
        return f"from {one} to {other}"
    return f"between {other} and {one}" if one == others else f"between {one} and {other}"


def _of_metric(metric: Metric, result: survey.Survey, names: Sequence[str]) -> Iterator[Finding]:
    usual, figures = in_units(metric, result.usual), result.figures
    least, most = (in_units(metric, pick(figures.values())) for pick in (min, max))
    spread = "" if least == most else f", and from {least} to {most}"
    yield Finding(metric.value, f"usually {usual}{spread}")
    for suspect in result.slow:
        figure = in_units(metric, figures[suspect.links[0]])
        subject = "slow link"
        if suspect.host is not None:
            subject, figure = "slow host", f"{figure} at best"
        where = _place(metric, suspect, names)
        yield problem(subject, f"the {metric.value} {where} is {figure}, where {usual} is usual")
    if result.untried:
        more = count(len({link for each in result.untried for link in each.links}), "more link")
        text = f"{more} seemed slow, but only {survey.MOST_TRIALS} suspects are measured alone"
        yield Finding("unconfirmed", text)


def _table(results: Mapping[Metric, survey.Survey], names: Sequence[str]) -> Iterator[Finding]:
    def cell(metric: Metric, one: int, other: int) -> str:
        return in_units(metric, results[metric].figures[one, other])

    line = f"{{:{max(map(len, ['from', *names]))}}}  " * 2 + "{:>11}  {:>11}  {:>10}"
    yield Finding("each pair", line.format("from", "to", "bandwidth", "back", "round trip"))
    for one, other in sorted(results[Metric.ROUND_TRIP].figures):
        there, back = cell(Metric.BANDWIDTH, one, other), cell(Metric.BANDWIDTH, other, one)
        trip = cell(Metric.ROUND_TRIP, one, other)
        yield Finding("", line.format(names[one], names[other], there, back, trip))


def findings(names: Sequence[str], measure: survey.Measure) -> Iterator[Finding]:
    """`names` are those of the hosts."""
    hosts = len(names)
    if hosts == 1:
        yield Finding("pairs", "none: all ranks are on one host")
        return
    pairs = sum(map(len, survey.rounds(hosts)))
    yield Finding("pairs", f"{pairs} of {hosts * (hosts - 1) // 2}")
    results = {}
    for metric in Metric:
        results[metric] = survey.run(metric, hosts, measure)
        yield from _of_metric(metric, results[metric], names)
    if pairs <= _MOST_PAIRS_LISTED:
        yield from _table(results, names)
