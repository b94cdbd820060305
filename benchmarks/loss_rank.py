"""One rank: `loss_rank.py TASK RUN...`, where a run is JSON with an entry, a seed and steps.

A run that names no steps is timed, and not trained.
"""

from __future__ import annotations

import contextlib
import gc
import json
import sys
from typing import Any

from language_models import TASKS, Task
from language_training import LanguageTraining
from loss_plan import BASELINE, UNTRAINED
from sides import Perseus
from timing import tell
from traffic import cost_of_step
from wire_settings import SETTINGS


def measure(task: Task, entry: str, seed: int, steps: int | None = None) -> dict[str, Any]:
    setting = SETTINGS[BASELINE if entry == UNTRAINED else entry]
    # Tuning would take most of a short run, and runs with it need not repeat.
    with contextlib.closing(Perseus(setting.plus(HOROVOD_AUTOTUNE="0").variables)) as side:
        training = LanguageTraining(side, task, seed)
        if steps is not None:
            return {"curve": training.train(steps)}
        for _ in range(2 + setting.first_steps):
            training.step()
        return cost_of_step(training.step, setting.cycle, duration=1.5)


def main(name: str, *runs: str) -> None:
    task = TASKS[name]()
    for run in map(json.loads, runs):
        tell(**run, **measure(task, **run))
        gc.collect()


if __name__ == "__main__":
    main(*sys.argv[1:])
