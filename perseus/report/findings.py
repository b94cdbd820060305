"""The findings in words, for the terminal and the page alike."""

from __future__ import annotations

from collections.abc import Iterator

from perseus.quoting import shorten
from perseus.report import steps, units
from perseus.report.advice import LEAST_GAIN, Advice
from perseus.report.analysis import Analysis
from perseus.report.ranks import Breakdown
from perseus.report.units import duration
from perseus.transport.placement import count, list_ranks

_RECORD = "PERSEUS_TIMELINE=FILE"
_FEW_STEPS = 10
_PHASES = "before backward", "in backward", "after backward"


def where(breakdown: Breakdown) -> str:
    return f"rank {breakdown.rank.number} on {shorten(breakdown.rank.host)}"


def about_step(job: Analysis) -> str:
    shown = job.balance.usual
    times = shown.times
    work, exposed, waited = (
        units.share(each, times.step) for each in (times.work, times.exposed, times.waited)
    )
    subject = "A typical step takes" if job.has_steps else "The timeline covers"
    return (
        f"{subject} {duration(job.times.step)}. On rank {shown.rank.number} that is "
        f"{work} own work, {exposed} exposed communication and {waited} waiting for other ranks."
    )


def about_ranks(job: Analysis) -> str:
    balance = job.balance
    own, usual = job.times, balance.usual.times
    if len(job.breakdowns) == 1:
        return (
            f"Only {where(balance.slowest)} is shown. To compare ranks, record all with {_RECORD}."
        )
    works = f"works for {duration(own.work)}, where {duration(usual.work)} is usual"
    if not balance.stragglers:
        return (
            f"No rank steadily holds up the others. The busiest, {where(balance.slowest)}, {works}."
        )
    phase = max(zip(own, usual, _PHASES), key=lambda each: each[0] - each[1])[2]
    others = [each.rank.number for each in balance.stragglers if each is not balance.slowest]
    also = f" Also slow: {shorten(list_ranks(others))}." if others else ""
    return f"The slowest is {where(balance.slowest)}. It {works}, and loses most {phase}.{also}"


def about_link(job: Analysis) -> Iterator[str]:
    link = job.link
    if link.sent and job.has_steps:
        sender = "A host" if job.trace.ranks[1:] else "This rank"
        yield (
            f"{sender} sends {units.size(link.sent)} a step, at "
            f"{units.link_rate(link.sent, link.busy)}. The link is busy for {duration(link.busy)}, "
            f"and the program is blocked for {duration(link.stalled)} of that."
        )


def about_advice(job: Analysis, advice: Advice) -> str:
    speed = job.times.step / advice.step
    return f"{advice.change}: {advice.bound} {duration(advice.step)} a step, {speed:.2f}x as fast."


def why_no_advice(job: Analysis) -> str:
    times = job.times
    if not job.has_steps:
        return "No setting can be judged without steps."
    if not (job.link.crossing or job.link.inside):
        return "No setting can be judged: no collective of these steps goes through Perseus."
    if job.is_on_nccl and not job.link.crossing and not job.trace.ranks[1:]:
        return f"No setting can be judged: for NCCL that takes all ranks' hosts, from {_RECORD}."
    verdict = f"No setting would shorten a step by {LEAST_GAIN:.0%}"
    if not job.link.crossing:
        return f"{verdict}: nothing crosses a network, so no wire format has an effect."
    if times.work >= 0.8 * times.step:
        stalled = duration(job.link.stalled)
        return f"{verdict}: it is bound by compute, and waits {stalled} for the link."
    if times.waited > times.exposed:
        return f"{verdict}: it waits mostly for other ranks to arrive, not for bytes."
    return f"{verdict}: what it waits for is latency, or bytes that Perseus cannot shrink further."


def caveats(job: Analysis) -> Iterator[str]:
    trace, sample = job.trace, job.sample
    if not trace.version:
        yield (
            "This timeline is of an earlier release, and has no steps, waits or bytes. Record "
            f"another with {_RECORD}."
        )
    elif not job.has_steps:
        yield (
            "This timeline has fewer than two steps, so its times are totals. Record a job that "
            f"calls its optimizer's step() at least {_FEW_STEPS} times, with {_RECORD}."
        )
    elif len(sample.rank.steps) < (enough := max(_FEW_STEPS, 3 * steps.full_period(trace))):
        made = count(len(sample.rank.steps), "step")
        yield f"This timeline has only {made}. Record {enough} or more for steady figures."
    elif sample.is_tuning:
        yield "Tuning may not have ended in this timeline, so later steps may be a little faster."
    shown = {each.rank.number for each in job.breakdowns}
    if missing := [rank.number for rank in trace.ranks if rank.number not in shown]:
        yield f"Left out, for lack of typical steps: {shorten(list_ranks(missing))}."
    if job.is_on_nccl:
        yield (
            "These are the host's times, and with NCCL it runs ahead of the GPU. Its waits for "
            "the GPU's own kernels count as own work, and the default stream's waits for a "
            "collective as exposed."
        )


def summary(job: Analysis) -> list[str]:
    return [about_step(job), about_ranks(job), *about_link(job)] if job.trace.version else []
