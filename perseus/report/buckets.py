"""The transfers that recur from step to step, with their means."""

from __future__ import annotations

import collections
import dataclasses
import re
from statistics import fmean

from perseus.report.intervals import length
from perseus.report.link import Link, Load
from perseus.report.trace import Trace

# The counters in the names of unnamed operations, of local steps and of downsampling.
_COUNTER = re.compile(r"(?<=^noname)\.\d+$|\.step \d+(?=, [\w.]+$)|, part \d+$")


def _is_of_fsdp(load: Load) -> bool:
    """Its gradients pass through no reducer, and reach the backend with no name."""
    one = load.transfer
    is_unnamed = all(name.startswith(f"{one.kind}.noname.") for name in one.names)
    is_in_backward = load.backward is not None and one.submitted <= load.backward.end
    return is_unnamed and ("blocks" in one.wire or (one.kind == "reducescatter" and is_in_backward))


def is_of_reducer(load: Load) -> bool:
    """The tables that go with its buckets have their role, and are of integers."""
    return load.transfer.role == "gradients" and "int" not in load.transfer.dtype


def has_gradients(load: Load) -> bool:
    return is_of_reducer(load) or _is_of_fsdp(load)


@dataclasses.dataclass(frozen=True)
class Row:
    names: tuple[str, ...]
    kind: str
    size: int
    wire: str
    is_bucket: bool
    parameters: tuple[str, ...]
    per_step: float
    sent: float
    duration: float
    seconds: float  # its share, where lanes work side by side
    spans: list[tuple[float, float, float]]  # submitted, begun and ended, from the start of a cycle


def _name(kind: str, name: str) -> str:
    plain = _COUNTER.sub("", name.removeprefix(f"{kind}."))
    return "unnamed" if plain == "noname" else plain


def tabulate(trace: Trace, link: Link) -> list[Row]:
    """In the order in which they start. The spans are those of the cycle of median length."""
    by_length = sorted(link.cycles, key=lambda each: length(each.window))
    shown = by_length[len(by_length) // 2]
    groups = collections.defaultdict(list)
    for cycle in link.cycles:
        for load in (*cycle.crossing, *cycle.inside):
            one = load.transfer
            names = tuple(dict.fromkeys(_name(one.kind, each) for each in one.names))
            key = names, one.kind, one.size, one.wire or one.dtype, has_gradients(load)
            groups[key].append((cycle, load))
    rows = []
    zero = shown.window.begin
    for key, members in sorted(
        groups.items(),
        key=lambda item: fmean(load.transfer.begin - cycle.window.begin for cycle, load in item[1]),
    ):
        transfers = [load.transfer for _, load in members]
        drawn = [load.transfer for cycle, load in members if cycle is shown]
        rows.append(
            Row(
                *key,
                trace.parameters.get((transfers[0].names, transfers[0].size), ()),
                len(members) / link.step_count,
                fmean(each.sent for each in transfers),
                fmean(map(length, transfers)),
                fmean(load.seconds for _, load in members),
                [(x.submitted - zero, x.begin - zero, x.end - zero) for x in drawn],
            )
        )
    return rows
