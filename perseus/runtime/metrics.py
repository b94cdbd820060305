"""Keeps a rank's `stats()` in a file, in Prometheus's text format."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import threading
from collections.abc import Mapping
from pathlib import Path

from perseus import log
from perseus.formats import located
from perseus.runtime import paths
from perseus.runtime.stats import Stats, stats
from perseus.transport import resources

_INTERVAL_SECONDS = 2.0
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def _sample(name: str, labels: Mapping[str, object], value: float) -> str:
    pairs = (f'{key}="{str(text).translate(_ESCAPES)}"' for key, text in labels.items())
    return f"{name}{{{','.join(pairs)}}} {value}"


def render(snapshot: Stats, labels: Mapping[str, object]) -> str:
    lines = []
    for field in (each for each in dataclasses.fields(snapshot) if each.metadata):
        name = f"perseus_{field.name}_total"
        lines += [f"# HELP {name} {field.metadata['meaning']}", f"# TYPE {name} counter"]
        lines.append(_sample(name, labels, getattr(snapshot, field.name)))
    name = "perseus_setting_info"
    lines += [f"# HELP {name} The settings in force.", f"# TYPE {name} gauge"]
    for variable, value in snapshot.settings.items():
        if value not in (None, ""):
            shown = int(value) if isinstance(value, bool) else value
            lines.append(_sample(name, {**labels, "variable": variable, "value": shown}, 1))
    return "\n".join(lines) + "\n"


class MetricsFile:
    def __init__(self, given: str, rank: int, host: str) -> None:
        """Raises SettingsError for a bad path."""
        self._path = paths.path_for(located(given), rank)
        self._labels = {"rank": rank, "host": host}
        self._is_closing, self._has_failed = threading.Event(), True
        self._lock = threading.Lock()
        with paths.trying("PERSEUS_METRICS_FILE", given):
            self._write()
            self._has_failed = False
        resources.start_thread("perseus-metrics", self._keep_writing)

    def _write(self) -> None:
        """A reader sees a whole file, the old one or the new."""
        target = Path(os.path.realpath(self._path))
        if target.exists() and not target.is_file():  # the rename would replace even /dev/null
            raise OSError(0, "it is not a regular file")
        draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
        try:
            draft.write_text(render(stats(), self._labels), "utf-8", "replace")
            draft.replace(target)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _try_to_write(self) -> None:
        with self._lock:
            try:
                self._write()
                self._has_failed = False
            except OSError as error:
                if not self._has_failed:
                    log.warning(f"perseus: {self._path} cannot be updated: {error.strerror}")
                self._has_failed = True

    def _keep_writing(self) -> None:
        while not self._is_closing.wait(_INTERVAL_SECONDS):
            self._try_to_write()

    def close(self) -> None:
        self._is_closing.set()
        self._try_to_write()
