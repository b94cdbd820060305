"""The settings of Perseus that are measured between hosts, by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from workloads import EXACT, IN_4_BITS, IN_8_BITS, IN_16_BITS


@dataclasses.dataclass(frozen=True)
class Setting:
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    tolerance: float | None = None  # of one step's gradients; None if some wait for a later step
    cycle: int = 1  # the steps after which its traffic repeats
    first_steps: int = 0  # before it takes effect

    def plus(self, **variables: str) -> Setting:
        return dataclasses.replace(self, variables={**self.variables, **variables})


def _bits(bits: int | str, tolerance: float, first_steps: int = 0) -> Setting:
    return Setting({"PERSEUS_WIRE_BITS": str(bits)}, tolerance, first_steps=first_steps)


def _downsampling(n: int) -> Setting:
    return Setting({"PERSEUS_DOWNSAMPLE_N_ELEMENTS": str(n)}, cycle=n)


def _power_sgd(rank: int, start: int = 10) -> Setting:
    variables = {
        "AIAK_POWERSGD_COMPRESSION": "1",
        "AIAK_MATRIX_APPROXIMATION_RANK": str(rank),
        "AIAK_START_COMPRESS_ITER": str(start),
    }
    return Setting(variables, first_steps=start)


def _local(steps: int, bits: int) -> Setting:
    return Setting({"PERSEUS_LOCAL_STEPS": str(steps), "PERSEUS_WIRE_BITS": str(bits)}, cycle=steps)


_FP32, _DEFAULT = _bits(32, EXACT), Setting(tolerance=IN_16_BITS)
_TCP = {"PERSEUS_TRANSPORT": "tcp"}
_TWO_LINKS = {**_TCP, "PERSEUS_GLOO_NETWORK_INTERFACE": "eth0,eth1"}
OUTER_STEPS = {
    "": {},
    ", plain": {"PERSEUS_OUTER_LR": "1", "PERSEUS_OUTER_MOMENTUM": "0"},
    ", outer 0.7 and 0.9": {"PERSEUS_OUTER_LR": "0.7", "PERSEUS_OUTER_MOMENTUM": "0.9"},
}

SETTINGS = {
    "FP32": _FP32,
    "default": _DEFAULT,
    "8 bits": _bits(8, IN_8_BITS),
    "4 bits": _bits(4, IN_4_BITS),
    "auto": _bits("auto", IN_8_BITS, first_steps=5),
    "FP32, TCP": _FP32.plus(**_TCP),
    "FP32, TCP, two links": _FP32.plus(**_TWO_LINKS),
    "default, TCP": _DEFAULT.plus(**_TCP),
    "default, TCP, two links": _DEFAULT.plus(**_TWO_LINKS),
    "FP16 x 10": _DEFAULT.plus(PERSEUS_ALLREDUCE_DTYPE="2"),
    "automatic scale": _DEFAULT.plus(PERSEUS_ALLREDUCE_GRADIENT_SCALE="auto"),
    "BF16": _DEFAULT.plus(AIAK_FP16_COMPRESSION="2"),
    "accumulation of 2": Setting({"PERSEUS_ACCUMULATE_N_STEPS": "2"}, cycle=2),
    **{f"downsampling by {n}": _downsampling(n) for n in (2, 8)},
    **{f"PowerSGD, rank {rank}": _power_sgd(rank) for rank in (1, 4)},
    "local steps with no exchange": Setting({"PERSEUS_LOCAL_STEPS": "1000000"}),
    "50 local steps, 4 bits, TCP": _local(50, 4).plus(**_TCP),
    **{f"50 local steps, {bits} bits": _local(50, bits) for bits in (16, 8)},
    **{
        f"{steps} local steps, 4 bits{name}": _local(steps, 4).plus(**variables)
        for steps in (50, 5)
        for name, variables in OUTER_STEPS.items()
    },
}

# The ways to send less that AIACC and AIAK have, which are measured both for speed and for loss.
FROM_THE_MANUALS = (
    *("FP16 x 10", "automatic scale", "BF16", "accumulation of 2"),
    *("downsampling by 2", "downsampling by 8", "PowerSGD, rank 1", "PowerSGD, rank 4"),
)
