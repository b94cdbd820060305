"""The time and the bytes of a training step between hosts."""

from __future__ import annotations

import time
from pathlib import Path

from timing import Call, largest, turn

FEWEST_CYCLES = 3
QUIET_SECONDS, QUIET_BYTES = 0.06, 10_000  # longer than a round trip; more than heartbeats


def _bytes_sent() -> int:
    """By this host, on all links, with the headers that the kernel counts."""
    counters = Path("/sys/class/net").glob("eth*/statistics/tx_bytes")
    return sum(int(counter.read_text()) for counter in counters)


def _bytes_sent_when_quiet() -> int:
    """An exchange of local steps goes on after the step that began it."""
    while True:
        before = _bytes_sent()
        time.sleep(QUIET_SECONDS)
        sent = _bytes_sent()
        if largest(sent - before) < QUIET_BYTES:
            return sent


def cost_of_step(step: Call, cycle: int, duration: float) -> dict[str, float]:
    """On the slowest rank and the busiest host, over whole cycles of about `duration` seconds.

    The timed cycles follow an untimed one with no pause and no barrier, in which an exchange could
    finish at no cost.
    """

    def run_cycle() -> None:
        for _ in range(cycle):
            step()

    started = time.perf_counter()
    run_cycle()
    count = max(int(duration / largest(time.perf_counter() - started)), FEWEST_CYCLES)
    before = _bytes_sent_when_quiet()
    seconds = turn(run_cycle, count)
    sent = largest(_bytes_sent_when_quiet() - before) / (count + 1)
    return {"ms": seconds / cycle * 1e3, "MB": sent / cycle / 1e6}
