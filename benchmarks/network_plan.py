"""What is measured between two hosts, and the goals that it is held against."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from workloads import EXACT, IN_16_BITS


@dataclasses.dataclass(frozen=True)
class Entry:
    library: str = "Perseus"
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fp16: bool = False  # a peer's own option
    tolerance: float | None = None  # of one step's gradients; None if some wait for a later step
    points: float | None = None  # of accuracy that it may lose; None if it is not trained


def _downsampling(n: int, momentum: float = 1) -> Entry:
    variables = {
        "PERSEUS_DOWNSAMPLE_N_ELEMENTS": f"{n}",
        "PERSEUS_GRADIENT_MOMENTUM": f"{momentum}",
    }
    return Entry(variables=variables, points=1)


def _power_sgd(layout: int, rank: int = 1) -> Entry:
    variables = {
        "AIAK_POWERSGD_COMPRESSION": str(layout),
        "AIAK_MATRIX_APPROXIMATION_RANK": str(rank),
        "AIAK_START_COMPRESS_ITER": "10",
    }
    return Entry(variables=variables, points=1)


def _halves(**variables: str) -> Entry:
    return Entry(variables=variables, tolerance=IN_16_BITS, points=0.5)


_FP32 = {"PERSEUS_ALLREDUCE_DTYPE": "1"}
_TCP = {"PERSEUS_TRANSPORT": "tcp"}
_TWO_LINKS = {**_FP32, **_TCP, "PERSEUS_GLOO_NETWORK_INTERFACE": "eth0,eth1"}

ENTRIES = {
    "Horovod": Entry("Horovod", tolerance=EXACT),
    "Horovod, FP16": Entry("Horovod", fp16=True, tolerance=IN_16_BITS),
    "DDP": Entry("DDP", tolerance=EXACT),
    "DDP, FP16": Entry("DDP", fp16=True, tolerance=IN_16_BITS),
    "no communication": Entry("alone"),
    "FP32": Entry(variables=_FP32, tolerance=EXACT, points=0),
    "FP32, TCP": Entry(variables=_FP32 | _TCP, tolerance=EXACT),
    "FP32, TCP, two links": Entry(variables=_TWO_LINKS, tolerance=EXACT),
    "default": _halves(),
    "default, TCP": Entry(variables=_TCP, tolerance=IN_16_BITS),
    "FP16 everywhere": _halves(PERSEUS_ALLREDUCE_DTYPE="0"),
    "automatic scale": _halves(PERSEUS_ALLREDUCE_GRADIENT_SCALE="auto"),
    "BF16": _halves(AIAK_FP16_COMPRESSION="2"),
    "accumulation of 2": Entry(variables={"PERSEUS_ACCUMULATE_N_STEPS": "2"}, points=1),
    **{f"downsampling by {n}": _downsampling(n) for n in (2, 4, 8)},
    **{f"downsampling by {n}, momentum 0.9": _downsampling(n, 0.9) for n in (2, 4, 8)},
    "PowerSGD": _power_sgd(1),
    "PowerSGD, batched": _power_sgd(2),
    "PowerSGD, rank 4": _power_sgd(1, 4),
}

PEERS = ("Horovod", "DDP")
MOST_MEGABYTES = 13.5  # of the default


@dataclasses.dataclass(frozen=True)
class Goal:
    """The entry is to be `ratio` times as fast as the best of `others`."""

    entry: str
    ratio: float
    others: tuple[str, ...] = PEERS


def speed_goals(ranks: int) -> list[Goal]:
    return [
        *(Goal(name, 1.8 if ranks == 2 else 2.3) for name in ("default", "default, TCP")),
        *(Goal(name, 1) for name in ("FP32", "FP32, TCP")),
        *(Goal(name, 4) for name in ("PowerSGD", "PowerSGD, batched")),
        Goal("FP32, TCP, two links", 1.6, ("FP32", "FP32, TCP")),
    ]


# Percent of the default's bytes.
SAVINGS = {f"downsampling by {n}": 100 - 100 / n for n in (2, 4, 8)}
