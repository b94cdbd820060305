"""Writes one checkpoint at a time, in the background."""

from __future__ import annotations

import dataclasses
import secrets
import threading
from collections.abc import Callable

from perseus import log
from perseus.errors import HorovodInternalError
from perseus.torch.horovod.elastic import copies
from perseus.torch.horovod.elastic.checkpoints.folder import Folder
from perseus.torch.horovod.elastic.checkpoints.sections import Outgoing
from perseus.transport import resources


@dataclasses.dataclass
class Series:
    """The checkpoints of one state. All ranks have the same."""

    index: int  # among the program's states
    run: str = dataclasses.field(default_factory=lambda: secrets.token_hex(8))  # outlasts a resume
    number: int = 0  # the last that was given out
    damaged: frozenset[int] = frozenset()
    has_resumed: bool = False  # or has found nothing to resume from


class Writer:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.problem = ""  # of the last write
        self._is_idle = threading.Event()
        self._is_idle.set()

    @property
    def is_idle(self) -> bool:
        return self._is_idle.is_set()

    def wait(self) -> None:
        self._is_idle.wait()

    def start(self, series: Series, make: Callable[[], Outgoing], may_be_taken: bool) -> None:
        """No failure raises: training goes on. `may_be_taken`: other ranks try the same number."""
        series, is_idle = dataclasses.replace(series), threading.Event()

        def write() -> None:
            try:
                header, pieces = outgoing.collect()
                self.folder.write(series.number, {"run": series.run, **header}, pieces)
                self.folder.prune(series.run, series.damaged)
                self._report(series, None)
            except Exception as error:
                is_done = may_be_taken and isinstance(error, FileExistsError)
                self._report(series, None if is_done else error)
            finally:
                copies.give_back(outgoing.tensors)
                is_idle.set()

        try:
            outgoing = make()
            copies.lend(outgoing.tensors)
            resources.start_thread("perseus-checkpoint", write)
        except HorovodInternalError:
            raise
        except Exception as error:
            return self._report(series, error)
        self._is_idle = is_idle

    def _report(self, series: Series, error: Exception | None) -> None:
        """A full disk is told of once, and not at every commit."""
        path, before = self.folder.file(series.number), self.problem
        if error is None:
            self.problem = ""
            return (log.info if before else log.debug)(f"perseus: saved the checkpoint {path}")
        self.problem = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        if self.problem != before:
            log.warning(
                f"perseus: warning: cannot write the checkpoint {path}: {self.problem}. The "
                "earlier ones are kept, and later commits try again"
            )
