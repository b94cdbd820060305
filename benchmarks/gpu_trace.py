"""Where a GPU's time goes, from a trace of torch's profiler."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

# A trace also has spans on the GPU's tracks for annotations, which cover the gaps between kernels.
GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")

_Span = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Times:
    """In milliseconds a step. They add up to the time from the first work to the last."""

    computing: float  # anything but NCCL's kernels, so packing too
    only_communicating: float
    idle: float

    @property
    def step(self) -> float:
        return self.computing + self.only_communicating + self.idle


def _covered(spans: Iterable[_Span]) -> float:
    total, reached = 0.0, -math.inf
    for begin, end in sorted(spans):
        total += max(0.0, end - max(begin, reached))
        reached = max(reached, end)
    return total


def times_in(trace: Mapping[str, Any], steps: int, kinds: Collection[str] = GPU_WORK) -> Times:
    """`trace` is what `export_chrome_trace` has written, in microseconds."""
    work = [x for x in trace["traceEvents"] if x.get("ph") == "X" and x.get("cat") in kinds]
    if not work:
        raise ValueError("the profiler has recorded no work on the GPU; is CUPTI usable here?")
    spans = [(each["ts"], each["ts"] + each["dur"]) for each in work]
    whole = max(end for _, end in spans) - min(begin for begin, _ in spans)
    busy = _covered(spans)
    computing = _covered(span for span, x in zip(spans, work) if not x["name"].startswith("nccl"))
    return Times(*(each / 1e3 / steps for each in (computing, busy - computing, whole - busy)))
