"""Whether this process is one of the tasks that srun has started together.

The variables of a step do not say so. A shell in `srun --pty` has them, and so does a batch script
that was submitted from a task, and what either of these runs has no peers.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from perseus import log
from perseus.transport.resources import process_status

# A shell or Python with neither a script nor -c, which reads commands from the terminal.
_INTERACTIVE = re.compile(
    r"(\S*/|-)?((a|ba|c|da|fi|k|tc|z)?sh|python[\d.]*)( --(rcfile|init-file) \S+| --\w+| -[^-c ]+)*"
)
# The title of the daemon that runs a step: "slurmstepd: [12.0]", or "[12.batch]".
_STEP_DAEMON = re.compile(r"slurmstepd\S*: \[\S+?\.(\d)?")
_PARENT, _TERMINAL = 1, 4


def variable_of_count(environment: Mapping[str, str]) -> str | None:
    """None outside a step. A batch script has SLURM_NTASKS too."""
    is_in_step = "SLURM_STEP_ID" in environment or "SLURM_STEPID" in environment
    names = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")[: 1 + is_in_step]
    return next((name for name in names if name in environment), None)


def is_task(environment: Mapping[str, str]) -> bool:
    if environment.get("SLURM_PROCID") != "0":  # which a batch script and a terminal have
        return True
    family = dict(_family())
    if "SLURM_PTY_PORT" in environment and _is_typed(environment, family):
        where = "was typed at the terminal of a Slurm step"
    elif _is_in_batch_script(environment, family):
        where = "runs in a batch script, with the variables of the step that submitted it"
    else:
        return True
    log.warning(f"perseus: this process {where}, so it is alone; srun starts several")
    return False


def _family() -> Iterator[tuple[str, list[str]]]:
    """The ids and command lines of this process and its ancestors, as far as they can be seen."""
    process = str(os.getpid())
    with contextlib.suppress(OSError):
        while process != "0":
            words = os.fsdecode(Path("/proc", process, "cmdline").read_bytes())
            yield process, words.rstrip("\0").split("\0")
            process = process_status(process)[_PARENT].decode()


def _is_typed(environment: Mapping[str, str], family: Mapping[str, list[str]]) -> bool:
    """`srun --pty python` does start tasks, and so does an srun that is typed at that terminal."""
    task = environment.get("SLURM_TASK_PID", "self")
    for process, words in family.items():
        if _INTERACTIVE.fullmatch(" ".join(words)):
            return True
        if process == task:
            return False
    # It has been detached from the shell, or a container hides its ancestors. There the terminal
    # tells: the tasks of a typed srun inherit its variables, but not the terminal itself.
    return Path("/proc", task).exists() or process_status("self")[_TERMINAL] != b"0"


def _is_in_batch_script(environment: Mapping[str, str], family: Mapping[str, list[str]]) -> bool:
    for words in family.values():
        if daemon := _STEP_DAEMON.match(words[0]):
            return not daemon[1]
        if any(word.endswith("/slurm_script") for word in words[:3]):
            return True
    # In a container those are out of sight. sbatch gives the job's count anew, and not the step's.
    count = environment.get("SLURM_STEP_NUM_TASKS")
    is_lone = environment.get("SLURM_GTIDS", "0") == "0"
    return is_lone and count is not None and environment.get("SLURM_NTASKS", count) != count
