"""A job's status in words."""

from __future__ import annotations

from collections.abc import Sequence

from perseus.quoting import printable, shorten
from perseus.status.client import Job, Rank, Stack
from perseus.transport.placement import count, list_ranks

_HEADINGS = "RANK", "HOST", "PID", "STEP", "STEP TIME", "WAITED", "EXPOSED", "WAITING FOR"
_HOST_COLUMN = 1
_USUAL_STEPS_IN_A_PAUSE = 5


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _activity(rank: Rank) -> str:
    if wait := rank.waiting_for:
        place = f" at {wait.call_site}" if wait.call_site else ""
        aside = ", in the background" if wait.in_background else ""
        return f"{wait.operation}{place}, for {_duration(wait.seconds)}{aside}"
    pause = rank.seconds_since_step or 0
    is_long = pause > max(_USUAL_STEPS_IN_A_PAUSE * (rank.step_seconds or 0), 1)
    return f"nothing; no step for {_duration(pause)}" if is_long else "nothing"


def _row(rank: Rank) -> tuple[str, ...]:
    if not rank.answered:
        return (str(rank.rank), rank.host, *"-----", "no answer: frozen, cut off or gone")
    return (
        *map(str, (rank.rank, rank.host, rank.pid, rank.step)),
        _duration(rank.step_seconds),
        f"{rank.share_waited:.0%}",
        f"{rank.share_exposed:.0%}",
        _activity(rank),
    )


def _most_telling(ranks: Sequence[Rank], room: int) -> list[Rank]:
    """The others wait for those that do not answer, and for those that wait least."""
    by_interest = sorted(ranks, key=lambda each: (each.answered, each.share_waited or 0))
    return sorted(by_interest[:room], key=lambda each: each.rank)


def table(job: Job, room: int | None = None) -> list[str]:
    """With `room`, at most so many ranks are shown."""
    command = printable(shorten(job.command))
    if not job.ranks:
        return [f"job {job.id}: no rank on this host answers; {command}"]
    hosts = count(len({each.host for each in job.ranks}), "host")
    shown = job.ranks if room is None else _most_telling(job.ranks, room)
    rows = [_HEADINGS, *(tuple(map(printable, _row(each))) for each in shown)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = [f"job {job.id}: {count(len(job.ranks), 'rank')} on {hosts}; {command}"]
    for *cells, last in rows:
        padded = (
            cell.ljust(width) if column == _HOST_COLUMN else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(cells, widths))
        )
        lines.append("  ".join((*padded, last)))
    if hidden := len(job.ranks) - len(shown):
        lines.append(f"and {count(hidden, 'more rank')}, which --once shows")
    return lines


def stacks(job: Job) -> list[str]:
    groups: dict[Stack, list[int]] = {}
    for rank in job.ranks:
        for stack in dict.fromkeys(rank.stacks or ()):
            groups.setdefault(stack, []).append(rank.rank)
    lines = []
    for stack in sorted(groups, key=lambda each: not each.is_main):
        thread = "the main thread" if stack.is_main else "another thread"
        lines += ["", f"{list_ranks(groups[stack])}, {thread} (innermost call last):"]
        lines += [f"  {printable(frame)}" for frame in stack.frames]
    return lines
