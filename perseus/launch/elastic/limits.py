"""What the elastic flags say."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence

from perseus import settings
from perseus.launch import bounds
from perseus.quoting import quote

_TIMEOUT_SECONDS = 600.0


@dataclasses.dataclass(frozen=True)
class Limits:
    first: int  # how many workers it takes to start
    least: int
    most: int | None = None
    script: str | None = None
    slots: int | None = None  # of a host that the script gives no number
    timeout: float | None = None
    resets: int | None = None
    cooldown: Sequence[float] | None = None

    def __post_init__(self) -> None:
        _ = self.seconds_to_wait
        bounds.require_count("--min-np", self.least, 1, bounds.MOST_RANKS)
        bounds.require_count("--max-np", self.most, 1, bounds.LARGEST_NUMBER)
        bounds.require_count("--slots-per-host", self.slots, 1, bounds.MOST_RANKS_ON_A_HOST)
        bounds.require_count("--reset-limit", self.resets, 0, bounds.LARGEST_NUMBER)
        if self.first < self.least:
            raise ValueError(f"-np is {self.first}, which is below --min-np, {self.least}")
        if self.most is not None and self.first > self.most:
            raise ValueError(f"-np is {self.first}, which is above --max-np, {self.most}")
        if self.cooldown is None:
            return
        for seconds in self.cooldown[:2]:
            bounds.require_seconds("an end of --blacklist-cooldown-range", seconds)
        if not (len(self.cooldown) == 2 and 0 < self.cooldown[0] <= self.cooldown[1]):
            raise ValueError(
                f"--blacklist-cooldown-range is {quote(self.cooldown)}; it takes the shortest and "
                "the longest time, in seconds above 0"
            )

    @property
    def seconds_to_wait(self) -> float:
        given = self.timeout or settings.launchers_seconds(os.environ, "HOROVOD_ELASTIC_TIMEOUT")
        return given or _TIMEOUT_SECONDS
