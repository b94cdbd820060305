"""Checks Perseus on this machine's GPUs. It needs no network and no mpirun, and installs nothing.

It builds the core in place for the python3 on PATH, or $PYTHON, and runs the parts that are named,
or else all. It goes on after a failure, and ends with a summary.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import math
import os
import re
import resource
import signal
import sys
import tempfile
from collections.abc import Sequence

from gpu_check import ROOT, build
from gpu_check.parts import PARTS, Part, packages_for
from gpu_check.runner import Runner, Stage

_SECONDS_TO_BUILD = 480
_SECONDS_TO_LOAD_TORCH = 180
_MINUTES_FOR_QUICK = 5
_CORES_FOR_A_PART = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="each is meant to fit in 10 minutes")
    add("--quick", action="store_true", help="the most telling parts, in about 3 minutes")
    add("--list", action="store_true", help="names the parts, and runs nothing")
    add("--stand-in", action="store_true", help="rehearses with no GPU, after scripts/test")
    add(
        "--minutes",
        type=float,
        help=f"a deadline for the whole check (default: {_MINUTES_FOR_QUICK} for --quick alone)",
    )
    add(
        "--jobs",
        type=int,
        default=max(1, len(os.sched_getaffinity(0)) // _CORES_FOR_A_PART),
        help="how many parts may share the GPU (default: %(default)s)",
    )
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    if options.minutes is None:
        options.minutes = _MINUTES_FOR_QUICK if options.quick and not options.parts else math.inf
    if not (options.jobs > 0 and options.minutes > 0):
        parser.error("--jobs and --minutes must be above 0")
    return options


def what_is_missing(parts: Sequence[Part], uses_stand_in: bool) -> list[str]:
    packages = packages_for(parts)
    missing = [
        f"the package {name} for {sys.executable}"
        for module, name in packages.items()
        if not importlib.util.find_spec(module)
    ]
    if uses_stand_in and not (ROOT / "build/stand-in/libnccl.so.2").exists():
        missing.append("the stand-in, which scripts/test builds")
    return missing + build.missing_tools()


def set_variables(uses_stand_in: bool, scratch: str) -> None:
    # Under the first a skipped test would fail, and under the last FP32 would be rounded to TF32.
    for name in ("CI", "PYTEST_ADDOPTS", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"):
        os.environ.pop(name, None)
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        PYTHONUNBUFFERED="1",
        PYTHONFAULTHANDLER="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        TEST_GPU_CHECK="1",
        TEST_REAL_GPU="" if uses_stand_in else "1",
        BENCHMARK_DIRECTORY=scratch,
    )
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ranks that hang are aborted


def prepare(runner: Runner) -> int:
    """Returns the number of GPUs."""
    stages = [
        Stage(name, [sys.executable, "-m", f"gpu_check.{name}"], seconds, is_vital=True)
        for name, seconds in (("machine", _SECONDS_TO_LOAD_TORCH), ("build", _SECONDS_TO_BUILD))
    ]
    found = re.search(r"^GPUs: (\d+)", "\n".join(runner.run_all(stages, 2)[0].lines), re.MULTILINE)
    return int(found[1]) if found else 0


def main() -> int:
    options = parse_arguments()
    is_whole = not (options.parts or options.quick)
    parts = [
        part
        for part in PARTS.values()
        if is_whole or part.name in options.parts or (options.quick and part.is_quick)
    ]
    if options.list:
        for part in parts:
            print(f"{part.name:12} {'quick' if part.is_quick else '':5}  {part.about}")
        return 0
    if missing := what_is_missing(parts, options.stand_in):
        print("scripts/gpu-check needs:", *missing, sep="\n  ", file=sys.stderr)
        return 2

    runner = Runner(options.minutes * 60)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: runner.stop("the check was interrupted"))
    with tempfile.TemporaryDirectory() as scratch:
        set_variables(options.stand_in, scratch)
        gpus = prepare(runner)
        for shares, group in itertools.groupby(parts, lambda part: part.shares_the_gpu):
            runner.run_all([part.stage(gpus) for part in group], options.jobs if shares else 1)
    return runner.sum_up()


if __name__ == "__main__":
    sys.exit(main())
