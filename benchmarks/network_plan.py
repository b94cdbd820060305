"""Which entries are measured on which hosts. An entry is a peer, or a setting of Perseus."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable

import networks
from launching import Starter
from wire_settings import FROM_THE_MANUALS

ALONE = "no communication"
HOROVOD = ("Horovod", "Horovod, FP16")
DDP = ("DDP", "DDP, FP16")
DDP_POWER_SGD = ("DDP, PowerSGD, rank 1", "DDP, PowerSGD, rank 4")


@dataclasses.dataclass(frozen=True)
class Yardstick:
    """A column of speeds, beside the fastest of some entries."""

    title: str
    entries: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    network: Callable[[], contextlib.AbstractContextManager[Starter]]
    ranks: int  # of all hosts
    entries: tuple[str, ...]
    repeated: tuple[str, ...] = ()  # in every round; the others only in the first


@dataclasses.dataclass(frozen=True)
class Plan:
    name: str
    link: str
    layouts: dict[str, Layout]  # by hosts x ranks of each
    yardsticks: tuple[Yardstick, ...]
    seconds: float  # for which an entry is timed
    is_tuned: bool


_EVERYWHERE = (*DDP, *DDP_POWER_SGD, ALONE, "FP32", "default", "8 bits", "4 bits", "auto")
_ON_TCP = ("FP32, TCP", "FP32, TCP, two links", "default, TCP", "default, TCP, two links")
_ON_TWO_HOSTS = (*_EVERYWHERE, *_ON_TCP, *FROM_THE_MANUALS)
_NEAR_DUPLICATES = ("default, TCP, two links", "automatic scale", "BF16")
_ON_2_X_2 = tuple(name for name in _ON_TWO_HOSTS if name not in _NEAR_DUPLICATES)
_MAIN = (*DDP, "default", "8 bits", "4 bits")

GIGABIT = Plan(
    "network",
    "1 Gbit/s",
    {
        "2x1": Layout(networks.two_hosts, 2, (*HOROVOD, *_ON_TWO_HOSTS), _MAIN),
        "2x2": Layout(networks.two_hosts, 4, _ON_2_X_2, _MAIN),
        "4x1": Layout(functools.partial(networks.switched_hosts, 4, 1000), 4, _EVERYWHERE),
        "8x1": Layout(functools.partial(networks.switched_hosts, 8, 1000), 8, _EVERYWHERE),
    },
    (
        Yardstick("speed beside DDP", ("DDP",)),
        Yardstick("beside the fastest peer in FP32 or FP16", (*HOROVOD, *DDP)),
    ),
    seconds=1,
    is_tuned=True,
)

_UNCONNECTED = "local steps with no exchange"  # a host still reduces among its own ranks
_LOCAL = (ALONE, _UNCONNECTED, "50 local steps, 4 bits, TCP", "50 local steps, 4 bits")
_BETWEEN_SITES = (
    *_LOCAL,
    "50 local steps, 8 bits",
    "50 local steps, 16 bits",
    "4 bits",
    "DDP, FP16",
)

SITES = Plan(
    "sites",
    networks.SITE_LINK,
    {
        "2x1": Layout(networks.two_sites, 2, _BETWEEN_SITES, _LOCAL),
        "2x2": Layout(networks.two_sites, 4, _BETWEEN_SITES, _LOCAL),
    },
    (
        Yardstick("speed beside no communication", (ALONE,)),
        Yardstick("beside no exchange", (_UNCONNECTED,)),
    ),
    seconds=3,
    is_tuned=False,  # as that takes more steps than the measurement
)
