"""The parts of the benchmark of loss, and the settings in each."""

from __future__ import annotations

from wire_settings import FROM_THE_MANUALS, OUTER_STEPS

BASELINE = "FP32"
UNTRAINED = "before fine-tuning"  # an entry that makes no step
TIMING, EQUAL_STEPS, EQUAL_TIME, FINE_TUNING = "timing", "equal-steps", "equal-time", "fine-tuning"


def _entries(local_steps: int) -> tuple[str, ...]:
    local = (f"{local_steps} local steps, 4 bits{name}" for name in OUTER_STEPS)
    return (BASELINE, "default", "8 bits", "4 bits", *FROM_THE_MANUALS, *local)


PARTS = {
    TIMING: _entries(50),
    EQUAL_STEPS: _entries(50),
    EQUAL_TIME: _entries(50),
    FINE_TUNING: (UNTRAINED, *_entries(5)),
}
