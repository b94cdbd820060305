"""Reads a timeline. All times become seconds."""

from __future__ import annotations

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from perseus.quoting import quote

MOST_BYTES = 2**30
_TOO_LARGE = "it has over 1 GiB; record fewer steps, with perseus.start_timeline()"
_FOREIGN = "it is not a timeline of Perseus; record one with PERSEUS_TIMELINE=FILE"


class TraceError(Exception):
    pass


class Interval(NamedTuple):
    begin: float
    end: float
    label: str = ""  # of a wait, its call site


class Transfer(NamedTuple):
    """A lane's work on one operation, or on several that were fused."""

    begin: float
    end: float
    submitted: float
    kind: str
    names: tuple[str, ...]
    size: int  # uncompressed
    dtype: str
    role: str
    wire: str
    sent: int  # to other hosts; NCCL does not tell
    on_network: float
    on_nccl: bool


@dataclasses.dataclass
class Rank:
    number: int
    host: str
    steps: list[Interval] = dataclasses.field(default_factory=list)
    passes: list[Interval] = dataclasses.field(default_factory=list)
    waits: list[Interval] = dataclasses.field(default_factory=list)
    transfers: list[Transfer] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Trace:
    """Each rank's lists are in the order of time."""

    ranks: list[Rank] = dataclasses.field(default_factory=list)
    version: str = ""  # none in the earlier format, which has only rank 0's transfers
    # Of the job. The timeline may have fewer.
    rank_count: int = 0
    host_count: int = 0
    settings: dict[str, object] = dataclasses.field(default_factory=dict)
    # By a bucket's names and size.
    parameters: dict[tuple[tuple[str, ...], int], tuple[str, ...]] = dataclasses.field(
        default_factory=dict
    )

    def count_of(self, variable: str) -> int:
        """Of a setting that is a whole number. Anything else gives 0."""
        value = self.settings.get(variable)
        return value if isinstance(value, int) else 0


def _field(source: dict[str, Any], key: str, kind: Any, default: object = None) -> Any:
    value = source.get(key, default)
    if not isinstance(value, kind) or (isinstance(value, (int, float)) and not 0 <= value < 1e18):
        raise ValueError(f"its {key!r} is {quote(value) if key in source else 'missing'}")
    return value


def _seconds(source: dict[str, Any], key: str, default: object = None) -> float:
    return float(_field(source, key, (int, float), default)) / 1e6


def _texts(source: dict[str, Any], key: str) -> tuple[str, ...]:
    values = _field(source, key, list, [])
    if not all(isinstance(each, str) for each in values):
        raise ValueError(f"its {key!r} are {quote(values)}")
    return tuple(map(sys.intern, values))


class _Reader:
    """It keeps little of each event, as it is parsed: all of them would take gigabytes."""

    def __init__(self) -> None:
        self.trace = Trace()
        self._count = 0
        self._ranks: dict[int, Rank] = {}
        self._begun: dict[tuple[int, int], tuple[float, str]] = {}  # by track; with a call site
        self._submitted: dict[tuple[int, str], float] = {}
        # Of an operation on NCCL, its place among the transfers and the pieces so far.
        self._pieces: dict[tuple[int, tuple[str, ...]], tuple[int, set[int]]] = {}

    def take(self, found: dict[str, Any]) -> object:
        if "ph" not in found:
            return found
        self._count += 1
        try:
            self._add(found)
        except ValueError as error:
            cause = f"event {self._count} is damaged: {error}" if self._ranks else _FOREIGN
            raise TraceError(cause) from None
        return self

    def _add(self, event: dict[str, Any]) -> None:
        phase, name, pid = event["ph"], _field(event, "name", str), _field(event, "pid", int)
        args = _field(event, "args", dict, {})
        if name == "process_name":
            self._add_rank(pid, args)
        elif pid not in self._ranks:
            raise ValueError(f"no rank has the pid {pid}")
        elif phase == "X":
            self._add_transfer(pid, name.lower(), event, args)
        elif phase == "b" and event.get("cat") == "agreement":
            self._submitted[pid, _field(args, "tensor", str)] = _seconds(event, "ts")
        elif phase == "B":
            site = sys.intern(_field(args, "call_site", str, ""))
            self._begun[pid, _field(event, "tid", int)] = _seconds(event, "ts"), site
        elif phase == "E" and (begun := self._begun.pop((pid, _field(event, "tid", int)), None)):
            rank, now = self._ranks[pid], _seconds(event, "ts")
            kept = {"step": rank.steps, "backward": rank.passes, "wait": rank.waits}
            kept.get(name, []).append(Interval(min(begun[0], now), now, begun[1]))

    def _add_rank(self, pid: int, args: dict[str, Any]) -> None:
        _field(args, "name", str)
        if not self._ranks:
            _field(args, "start_time_since_epoch_in_micros", int)
            job = _field(args, "job", dict, {})
            self.trace.version = _field(job, "version", str, "")
            self.trace.rank_count = _field(job, "ranks", int, 0)
            self.trace.host_count = _field(job, "hosts", int, 0)
            self.trace.settings = _field(job, "settings", dict, {})
        if pid in self._ranks:
            raise ValueError(f"two ranks have the pid {pid}")
        self._ranks[pid] = Rank(_field(args, "rank", int, 0), _field(args, "host", str, ""))
        self.trace.ranks.append(self._ranks[pid])

    def _add_transfer(
        self, pid: int, kind: str, event: dict[str, Any], args: dict[str, Any]
    ) -> None:
        begin, names = _seconds(event, "ts"), _texts(args, "tensors")
        new = Transfer(
            begin,
            begin + _seconds(event, "dur"),
            max((self._submitted.pop((pid, each), begin) for each in names), default=begin),
            sys.intern(kind),
            names,
            _field(args, "bytes", int, 0),
            sys.intern(_field(args, "type", str, "")),
            sys.intern(_field(args, "role", str, "collective")),
            sys.intern(_field(args, "wire", str, "")),
            _field(args, "bytes_sent", int, 0),
            _seconds(args, "network_us", 0),
            "piece" in args,
        )
        if "parameters" in args:
            self.trace.parameters[names, new.size] = _texts(args, "parameters")
        transfers = self._ranks[pid].transfers
        if new.on_nccl:
            piece = _field(args, "piece", int)
            place, seen = self._pieces.get((pid, names), (0, {piece}))
            if piece not in seen and transfers[place].size == new.size:
                seen.add(piece)
                old = transfers[place]
                transfers[place] = old._replace(
                    begin=min(old.begin, begin), end=max(old.end, new.end)
                )
                return
            self._pieces[pid, names] = len(transfers), {piece}
        transfers.append(new)


def read(path: Path) -> Trace:
    """Raises OSError or TraceError."""
    if path.stat().st_size > MOST_BYTES:
        raise TraceError(_TOO_LARGE)
    with path.open("rb") as file:
        content = file.read(MOST_BYTES + 1)  # a pipe has no size
    if not content or len(content) > MOST_BYTES:
        raise TraceError(_TOO_LARGE if content else "it is empty")
    reader = _Reader()
    try:
        events = json.loads(content, object_hook=reader.take)
    except (ValueError, RecursionError) as error:
        cause = "it is cut short or damaged" if reader.trace.ranks else "it is not JSON"
        raise TraceError(f"{cause}: {error}") from None
    if not isinstance(events, list) or not events or any(each is not reader for each in events):
        raise TraceError(_FOREIGN)
    for rank in reader.trace.ranks:
        for each in (rank.steps, rank.passes, rank.waits, rank.transfers):
            each.sort()
    return reader.trace
