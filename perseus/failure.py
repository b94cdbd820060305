"""Why a job has ended, as data: no code has to recognise a failure by its wording."""

from __future__ import annotations

import dataclasses
import enum


class FailureKind(enum.Enum):
    FAILED = "failed"  # the rank met an error of its own, and said which
    LOST = "lost"  # its process, or the link to it, is gone
    SILENT = "silent"  # it is frozen or cut off, and so not on its way out


@dataclasses.dataclass(frozen=True)
class Failure:
    kind: FailureKind
    rank: int | None  # the culprit; None if no one rank is
    host: str  # the culprit's, or empty
    text: str
