"""A rank's messages go through the logger "perseus", or to stderr if nothing handles that."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Mapping

from perseus import settings
from perseus.settings import LogLevel

_logger = logging.getLogger("perseus")
_environment: Mapping[str, str] = os.environ  # until a job starts, which reads it once


def take_level_from(environment: Mapping[str, str]) -> None:
    global _environment
    _environment = dict(environment)


def _number_of(level: LogLevel) -> int:
    return logging.DEBUG * max(level, 1)


def _threshold() -> int:
    """The root logger's level does not count: by default it would hide the line at the start."""
    asked = settings.read_or_none(_environment, "log_level")
    if asked is not None and settings.is_set(_environment, "log_level"):
        return _number_of(asked)
    return _logger.level or logging.INFO


def debug(line: str) -> None:
    _say(line, logging.DEBUG, _threshold())


def info(line: str) -> None:
    _say(line, logging.INFO, _threshold())


def warning(line: str) -> None:
    _say(line, logging.WARNING, _threshold())


def requested(line: str) -> None:
    """A warning that a setting has asked for, and that HOROVOD_LOG_LEVEL therefore leaves alone."""
    _say(line, logging.WARNING, _logger.level)


def warn(message: str, category: type[Warning] = RuntimeWarning, stacklevel: int = 1) -> None:
    """A Python warning, which a program can filter or raise. A log that it keeps has it too."""
    if _logger.hasHandlers():
        _say(f"perseus: {message}", logging.WARNING, _threshold())
    warnings.warn(message, category, stacklevel + 1)


def _say(line: str, level: int, threshold: int) -> None:
    if level < threshold or level <= _logger.manager.disable:
        return
    if not _logger.hasHandlers():
        print(f"{line}\n", end="", file=sys.stderr, flush=True)  # in one piece, among other ranks'
        return
    caller = sys._getframe(1)
    caller = caller.f_back or caller  # the core calls from a thread with no frames
    place = caller.f_code.co_filename, caller.f_lineno
    record = _logger.makeRecord(_logger.name, level, *place, line, (), None)
    # Not `handle`: by default, `logging.config` disables all loggers that exist before it.
    if _logger.filter(record):
        _logger.callHandlers(record)
