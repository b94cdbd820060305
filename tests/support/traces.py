"""Timelines of made-up jobs, whose steps are known exactly, and the pages made from timelines."""

import dataclasses
import itertools
import json
import re
from html.parser import HTMLParser

from perseus import cli

_BYTES_OF_32_VALUES = {32: 128, 16: 65, 8: 34, 4: 18}


@dataclasses.dataclass(frozen=True)
class MadeUp:
    """Times are in ms. The last rank of each host carries its bytes, a bucket at a time."""

    hosts: tuple = ("alpha", "beta")
    forward: float = 10
    update: float = 5
    buckets: tuple = ((10, 1_280_000), (10, 1_280_000))  # its part of backward, and its bytes
    bits: int = 16
    bytes_per_ms: float = 10_000
    late: tuple = ()  # pairs of a rank and its delay before forward
    overlaps: bool = False  # a bucket's span begins when it is ready, as on several lanes
    name: str = "bucket"
    parameters: tuple = ("weight", "bias")
    site: str = "train.py:7"
    args: tuple = ()  # pairs that replace those of the spans

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def _sent(self, size):
        return size * _BYTES_OF_32_VALUES[self.bits] // 128

    def _schedule(self):
        """For each bucket: when it is ready on a punctual rank, and its begin and end."""
        ready, end, delay = self.forward, 0, max((each for _, each in self.late), default=0)
        for work, size in self.buckets:
            ready += work
            begin = max(ready + delay, end)
            end = begin + self._sent(size) / self.bytes_per_ms
            yield ready, ready + delay if self.overlaps else begin, end

    @property
    def step(self):
        return list(self._schedule())[-1][2] + self.update

    def events(self, rank, zero, ids):
        def at(name, phase, time, **fields):
            return {"name": name, "ph": phase, "pid": rank + 1, "ts": (zero + time) * 1e3, **fields}

        def pair(name, begin, end, **args):
            track = ("step", "backward", "wait").index(name)
            return at(name, "B", begin, tid=track, args=args), at(name, "E", end, tid=track)

        def negotiation(begin, end, **args):
            fields = {"cat": "agreement", "id2": {"local": str(next(ids))}, "args": args}
            return (at("NEGOTIATE_ALLREDUCE", *each, **fields) for each in zip("be", (begin, end)))

        delay, has_network = dict(self.late).get(rank, 0), len(set(self.hosts)) > 1
        carries = has_network and self.hosts[rank] not in self.hosts[rank + 1 :]
        for index, (ready, begin, end) in enumerate(self._schedule()):
            name, size = f"allreduce.{self.name} {index}", self.buckets[index][1]
            yield from negotiation(ready + delay, begin, tensor=name)
            args = {"tensors": [name], "bytes": size, "type": "float32", "role": "gradients"}
            args["bytes_sent"] = self._sent(size) * carries
            args["network_us"] = (end - begin) * 1e3 * carries
            if has_network and self.bits < 32:
                args["wire"] = f"blocks of {self.bits} bits"
            if rank == 0:
                args["parameters"] = self.parameters
            args.update(self.args)
            yield at("ALLREDUCE", "X", begin, dur=(end - begin) * 1e3, args=args)
        yield from pair("wait", ready + delay, end, call_site=self.site)
        yield from pair("backward", self.forward + delay, end)
        yield from pair("step", 0, self.step)


def timeline(steps, **settings):
    """The events of these steps, each of them a `MadeUp`."""
    events = [
        {
            "name": "process_name",
            "ph": "M",
            "pid": rank + 1,
            "args": {"name": f"rank {rank} on {host}", "rank": rank, "host": host},
        }
        for rank, host in enumerate(steps[0].hosts)
    ]
    job = {"version": "0.1.0", "settings": {"PERSEUS_WIRE_BITS": steps[0].bits, **settings}}
    events[0]["args"].update(start_time_since_epoch_in_micros=1, job=job)
    zero, ids = 0, itertools.count()
    for step in steps:
        for rank in range(len(step.hosts)):
            events += step.events(rank, zero, ids)
        zero += step.step
    return events


def write(path, events):
    path.write_text("[" + ",\n".join(map(json.dumps, events)) + "\n]\n")
    return path


def ms(text):
    number, unit = re.search(r"([\d,.]+) (ms|s)\b", text).groups()
    return float(number.replace(",", "")) * (1 if unit == "ms" else 1000)


class Page(HTMLParser):
    """A report as a browser would read it."""

    def __init__(self, path):
        super().__init__()
        self.text, self.elements, self.tables = "", [], {}
        self._rows = self._cells = None
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "table":
            self._rows = self.tables[dict(attrs)["class"].split()[-1]] = []
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._cells = self._rows[-1]
            self._cells.append("")

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._cells = None

    def handle_data(self, data):
        self.text += data
        if self._cells:
            self._cells[-1] += data

    def rows(self, table):
        headings, *rows = self.tables.get(table, [[]])
        return [dict(zip(headings, row)) for row in rows]

    @property
    def step(self):
        return ms(re.search(r"A typical step takes .*", self.text)[0])

    @property
    def estimates(self):
        return {row["Change"]: ms(row["Estimated step"]) for row in self.rows("advice")}


def report(path):
    assert cli.main(["report", str(path)]) == 0
    return Page(path.with_suffix(".html"))
