"""One rank: `network_rank.py tuned|untuned SECONDS ENTRY...` times steps of `slim` for each."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable

from sides import Alone, Ddp, DdpPowerSgd, HorovodApi, Perseus, Side
from timing import tell
from traffic import cost_of_step
from training import Training
from wire_settings import SETTINGS, Setting
from workloads import EXACT, IN_16_BITS

# How to open each, and the tolerance of its gradients.
PEERS: dict[str, tuple[Callable[[], Side], float | None]] = {
    "Horovod": (lambda: HorovodApi("horovod.torch"), EXACT),
    "Horovod, FP16": (lambda: HorovodApi("horovod.torch", fp16=True), IN_16_BITS),
    "DDP": (Ddp, EXACT),
    "DDP, FP16": (lambda: Ddp(fp16=True), IN_16_BITS),
    "DDP, PowerSGD, rank 1": (lambda: DdpPowerSgd(1), None),
    "DDP, PowerSGD, rank 4": (lambda: DdpPowerSgd(4), None),
    "no communication": (Alone, None),
}


def open_perseus(setting: Setting, is_tuned: bool) -> Side:
    side = Perseus(setting.plus(HOROVOD_AUTOTUNE=str(int(is_tuned))).variables)
    side.warm_steps = setting.first_steps + (Perseus.warm_steps if is_tuned else 0)
    return side


def measure(side: Side, tolerance: float | None, cycle: int, duration: float) -> dict[str, float]:
    with contextlib.closing(side):
        training = Training(side, "slim")
        cost = cost_of_step(training.ready(tolerance), cycle, duration)
        if not isinstance(side, Alone):
            training.finish()
        return cost


def main(tuning: str, seconds: str, *names: str) -> None:
    for name in names:
        if name in PEERS:
            open_peer, tolerance = PEERS[name]
            cost = measure(open_peer(), tolerance, 1, float(seconds))
        else:
            setting = SETTINGS[name]
            side = open_perseus(setting, tuning == "tuned")
            cost = measure(side, setting.tolerance, setting.cycle, float(seconds))
        tell(entry=name, **cost)
        gc.collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
