"""horovodrun's flags that become variables, and its config file, which sets the same things."""

from __future__ import annotations

import argparse
import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from perseus.formats import FLAG
from perseus.launch import bounds
from perseus.quoting import quote
from perseus.settings import LogLevel


def amount(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= bounds.LARGEST_NUMBER:
        raise argparse.ArgumentTypeError(
            f"{quote(text)} is not a number of at least 0 and at most {bounds.LARGEST_NUMBER}"
        )
    return value


def _plain_amount(text: str) -> str:
    return repr(amount(text)).removesuffix(".0")


def _mebibytes(text: str) -> str:
    return str(int(amount(text) * 2**20))


def _level(text: str) -> str:
    if text.upper() not in LogLevel.__members__:
        raise argparse.ArgumentTypeError(
            f"{quote(text)} is none of {', '.join(LogLevel.__members__)}"
        )
    return text.upper()


def _path(text: str) -> str:
    if len(text) > 4096 or re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
        raise argparse.ArgumentTypeError(f"{quote(text)} cannot be a file's name")
    return text


@dataclasses.dataclass(frozen=True)
class Knob:
    flag: str
    key: str  # in the config file
    variable: str | None = None  # None if there is nothing to tune
    parse: Callable[[str], str] | None = _plain_amount  # None for a switch
    off: tuple[str, ...] = ()  # the flags that turn a switch off
    on: tuple[str, ...] = ()  # and any others that turn it on
    is_inverse: bool = False  # the variable is 1 when the switch is off


def _switch(flag: str, key: str, variable: str | None = None, **others: Any) -> Knob:
    return Knob(flag, key, variable, None, **{"off": (f"--no-{flag[2:]}",), **others})


KNOBS = (
    Knob(
        "--fusion-threshold-mb",
        "params.fusion_threshold_mb",
        "HOROVOD_FUSION_THRESHOLD",
        _mebibytes,
    ),
    _switch(
        "--hierarchical-allreduce",
        "params.hierarchical_allreduce",
        "HOROVOD_HIERARCHICAL_ALLREDUCE",
    ),
    Knob("--num-nccl-streams", "library_options.num_nccl_streams", "HOROVOD_NUM_NCCL_STREAMS"),
    Knob("--gloo-timeout-seconds", "library_options.gloo_timeout_seconds", "GLOO_TIMEOUT_SECONDS"),
    _switch(
        "--mpi-threads-disable",
        "library_options.mpi_threads_disable",
        "HOROVOD_MPI_THREADS_DISABLE",
    ),
    Knob("--timeline-filename", "timeline.filename", "HOROVOD_TIMELINE", _path),
    _switch("--timeline-mark-cycles", "timeline.mark_cycles", "HOROVOD_TIMELINE_MARK_CYCLES"),
    _switch("--stall-check", "stall_check.enabled", "HOROVOD_STALL_CHECK_DISABLE", is_inverse=True),
    Knob(
        "--stall-check-warning-time-seconds",
        "stall_check.warning_time_seconds",
        "HOROVOD_STALL_CHECK_TIME_SECONDS",
    ),
    Knob(
        "--stall-check-shutdown-time-seconds",
        "stall_check.shutdown_time_seconds",
        "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
    ),
    Knob("--log-level", "logging.level", "HOROVOD_LOG_LEVEL", _level),
    Knob("--cycle-time-ms", "params.cycle_time_ms"),
    Knob("--cache-capacity", "params.cache_capacity"),
    _switch("--hierarchical-allgather", "params.hierarchical_allgather"),
    _switch("--torus-allreduce", "params.torus_allreduce"),
    _switch("--autotune", "autotune.enabled", "HOROVOD_AUTOTUNE"),
    Knob("--autotune-log-file", "autotune.log_file", parse=str),
    Knob("--autotune-warmup-samples", "autotune.warmup_samples"),
    Knob("--autotune-steps-per-sample", "autotune.steps_per_sample"),
    Knob("--autotune-bayes-opt-max-samples", "autotune.bayes_opt_max_samples"),
    Knob("--autotune-gaussian-process-noise", "autotune.gaussian_process_noise"),
    Knob("--thread-affinity", "library_options.thread_affinity"),
    _switch(
        "--log-with-timestamp",
        "logging.with_timestamp",
        off=("--log-without-timestamp", "--log-hide-timestamp"),
        on=("--no-log-hide-timestamp",),
    ),
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    effective = parser.add_argument_group("settings, each of which sets a variable")
    idle = parser.add_argument_group("horovodrun's flags that have nothing to tune")
    for knob in KNOBS:
        group = effective if knob.variable else idle
        if knob.parse:
            group.add_argument(
                knob.flag, dest=knob.key, type=knob.parse, metavar="X", help=knob.variable
            )
            continue
        group.add_argument(
            knob.flag, *knob.on, dest=knob.key, action="store_const", const=True, help=knob.variable
        )
        group.add_argument(*knob.off, dest=knob.key, action="store_const", const=False)


def _controller(text: str) -> str:
    if text.lower() not in ("gloo", "mpi"):
        raise argparse.ArgumentTypeError(f"{quote(text)} is neither gloo nor mpi")
    return text.lower()


def _truth(text: str) -> bool:
    try:
        return bool(FLAG.parse(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{quote(text)} is neither true nor false") from None


_PARSERS = {"controller": _controller, **{knob.key: knob.parse or _truth for knob in KNOBS}}


def read_config(path: str) -> dict[str, Any]:
    """By key, such as "params.cycle_time_ms"."""
    from perseus.launch import config_file  # YAML is slow to import, and seldom needed

    what = f"the config file {quote(path)}"
    values = config_file.read(path, what)
    for key in filter(values.__contains__, _PARSERS):
        if not isinstance(values[key], str):
            raise ValueError(f"{what}, {key}: {quote(values[key])} is not a single value")
        try:
            values[key] = _PARSERS[key](values[key])
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{what}, {key}: {error}") from None
    return values


def variables(values: Mapping[str, Any]) -> dict[str, str]:
    return {
        knob.variable: values[knob.key]
        if knob.parse
        else str(int(values[knob.key] != knob.is_inverse))
        for knob in KNOBS
        if knob.variable and knob.key in values
    }


def idle_flags(values: Mapping[str, Any]) -> list[str]:
    return [knob.flag for knob in KNOBS if not knob.variable and values.get(knob.key)]


def unknown_keys(config: Mapping[str, Any]) -> list[str]:
    return sorted(config.keys() - _PARSERS.keys())
