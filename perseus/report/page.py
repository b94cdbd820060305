"""The page: one file, with no script, that asks for nothing else."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterator, Sequence
from importlib import resources

from perseus.quoting import first_few, shorten
from perseus.report import buckets, charts, findings, ranks, units
from perseus.report.advice import Advice
from perseus.report.analysis import Analysis
from perseus.report.intervals import length
from perseus.report.markup import Markup, folded, join, table, tag
from perseus.report.units import duration
from perseus.transport.placement import count

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_PARTS = ranks.Times._fields
_PART_NAMES = "Before backward", "Backward", "After backward", "Exposed", "Waiting"
_RANKS_IN_VIEW = 16
_MOST_BUCKETS = 1000
_MOST_OTHERS = 20
_LONGEST_NAME = 400


def _name(text: str) -> Markup:
    return tag("span", shorten(text, _LONGEST_NAME), class_="name")


def _note(text: str) -> Markup:
    return tag("p", text, class_="note")


def _advice(job: Analysis, advice: Sequence[Advice]) -> Iterator[str]:
    yield tag("h2", "What would help")
    if not advice:
        yield tag("p", findings.why_no_advice(job))
        return
    rows = (
        (
            each.change,
            f"{each.bound} {duration(each.step)}",
            f"{job.times.step / each.step:.2f}x",
            each.price,
            each.method,
        )
        for each in advice
    )
    yield table(
        "advice", ("Change", "Estimated step", "Speed", "Price", "How it is estimated"), rows
    )
    yield _note(
        f"A step now takes {duration(job.times.step)}. Each estimate is for that change alone, "
        "and the changes that cost least come first."
    )


def _rank_table(job: Analysis, name: str, shown: Sequence[ranks.Breakdown]) -> Markup:
    longest = max(each.times.step for each in job.breakdowns)
    slow = {each.rank.number for each in job.balance.stragglers}

    def row(rank: ranks.Breakdown) -> Sequence[str]:
        number, times = rank.rank.number, rank.times
        edges = [0.0, *itertools.accumulate(times)]
        bar = charts.bar(zip(_PARTS, edges, edges[1:], _PART_NAMES), longest)
        label = (
            join(f"{number} ", tag("b", "slow", class_="flag")) if number in slow else str(number)
        )
        return label, _name(rank.rank.host), bar, *map(duration, (*times, times.work))

    keys = map(charts.key, _PARTS, _PART_NAMES)
    return table(name, ("Rank", "Host", "", *keys, "Own work"), map(row, shown))


def _ranks(job: Analysis) -> Iterator[str]:
    yield tag("h2", "Where a step's time goes" if job.has_steps else "Where the time goes")
    if len(job.breakdowns) <= _RANKS_IN_VIEW:
        yield _rank_table(job, "ranks", job.breakdowns)
    else:
        falling = sorted(job.breakdowns, key=lambda each: -each.times.work)
        most = _RANKS_IN_VIEW - 4
        yield tag("p", f"These are the {most} ranks with the most own work, and the 4 with least.")
        yield _rank_table(job, "ranks", falling[:most] + falling[-4:])
        yield folded(f"All {len(falling):,} ranks", _rank_table(job, "ranks all", job.breakdowns))
    yield _note(
        "Before backward is loading data and the forward pass, and after backward is mostly the "
        "update. With backward they are a rank's own work. For the rest it is blocked: by exposed "
        "communication while one of its lanes is at work, and otherwise waiting for other ranks."
    )
    rank = job.balance.usual.rank
    if sites := ranks.call_sites(rank, job.sample)[:_MOST_OTHERS]:
        rows = ((_name(site or "unknown"), duration(seconds)) for site, seconds in sites)
        yield folded(f"Where rank {rank.number} is blocked", table("sites", ("Call", "Time"), rows))


def _transfer_table(job: Analysis, name: str, rows: Sequence[buckets.Row], most: int) -> Markup:
    whole = max(length(each.window) for each in job.link.cycles)

    def cells(row: buckets.Row) -> Sequence[str]:
        names = first_few(row.names) if row.names[1:] else "".join(row.names)
        title = join(_name(names), tag("small", f" {row.kind}"))
        if row.parameters:
            listed = tag("ul", *(tag("li", _name(each)) for each in row.parameters))
            title = join(title, folded(count(len(row.parameters), "parameter"), listed))
        spans = [
            part
            for submitted, begin, end in row.spans[:_MOST_BUCKETS]
            for part in (("waited", submitted, begin, "queued"), ("exposed", begin, end, "moving"))
        ]
        return (
            title,
            f"{row.per_step:.3g}" if row.per_step < 100 else units.figure(row.per_step),
            units.size(row.size) if row.size else "-",
            _name(row.wire or "-"),
            units.size(row.sent) if row.sent else "-",
            duration(row.duration),
            duration(row.seconds),
            units.bandwidth(row.size, row.seconds),
            units.link_rate(row.sent, row.seconds),
            charts.bar(spans, whole),
        )

    longest = sorted(range(len(rows)), key=lambda x: -rows[x].duration * rows[x].per_step)[:most]
    headings = (
        *("Name", "In a step" if job.has_steps else "Count", "Size", "Format", "Sent", "Time"),
        *("Share", "Bandwidth", "On the link"),
        join(charts.key("waited", "Queued "), charts.key("exposed", "Moving")),
    )
    drawn = table(name, headings, (cells(rows[index]) for index in sorted(longest)))
    more = len(rows) - len(longest)
    return join(drawn, _note(f"{more:,} more take less time, and are left out.") if more else "")


def _transfers(job: Analysis) -> Iterator[str]:
    rows = buckets.tabulate(job.trace, job.link)
    yield tag("h2", "Bandwidth of each bucket")
    if of_gradients := [each for each in rows if each.is_bucket]:
        yield _transfer_table(job, "transfers buckets", of_gradients, _MOST_BUCKETS)
        yield _note(
            f"As rank {job.balance.slowest.rank.number} sees them. Transfers that move at once "
            "divide that time into shares. Bandwidth is the uncompressed size over the share, and "
            "the rate on the link is what the host sends over it. The bars span one typical "
            f"{'step' if job.sample.period == 1 else f'cycle of {job.sample.period} steps'}."
        )
    else:
        yield tag("p", "This timeline shows no bucket of gradients.")
    if others := [each for each in rows if not each.is_bucket]:
        yield tag("h2", "Other collectives")
        yield _transfer_table(job, "transfers others", others, _MOST_OTHERS)


def _steps(job: Analysis) -> Iterator[str]:
    sample = job.sample
    mean = statistics.fmean(map(length, sample.rank.steps[1:]))
    yield tag("h2", "All steps")
    yield charts.step_times(sample)
    yield _note(
        f"The steps of rank {sample.rank.number}. The figures above are means over the "
        f"{len(sample.starts) * sample.period:,} in colour, which leaves out start-up, tuning, and "
        f"the fastest and slowest quarter. The mean of all but the first is {duration(mean)}."
    )


def render(title: str, job: Analysis, advice: Sequence[Advice]) -> str:
    trace = job.trace
    ranks, hosts = trace.rank_count or len(trace.ranks), trace.host_count or job.host_count
    facts = [f"{count(ranks, 'rank')} on {count(hosts, 'host')}"]
    facts += [count(len(job.sample.rank.steps), "step"), f"Perseus {shorten(trace.version)}"]
    settings = ((_name(name), _name(str(value))) for name, value in sorted(trace.settings.items()))
    body = [
        tag("h1", "Perseus report: ", _name(title)),
        _note(", ".join(facts)) if trace.version else "",
        tag("ul", *(tag("li", each) for each in findings.summary(job)), class_="findings"),
        *(tag("p", each, class_="caveat") for each in findings.caveats(job)),
        *_advice(job, advice),
        *(_ranks(job) if trace.version else ()),
        *_transfers(job),
        *(_steps(job) if job.has_steps else ()),
        folded("Settings", table("settings", ("Variable", "Value"), settings))
        if trace.settings
        else "",
    ]
    style = Markup(resources.files(__package__).joinpath("style.css").read_text("utf-8"))
    head = tag("head", _HEAD, tag("title", f"Perseus report: {title}"), tag("style", style))
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', *body), lang='en')}\n"
