"""Why a job has ended, as data: no code has to recognise a failure by its wording."""

from __future__ import annotations

import dataclasses
import enum
import json


class FailureKind(enum.Enum):
    """cpp/support/failure.h has the same."""

    FAILED = "failed"  # the rank met an error of its own, and said which
    LOST = "lost"  # its process, or the link to it, is gone
    SILENT = "silent"  # it is frozen or cut off, and so not on its way out
    LEFT = "left"  # it has shut down or exited in order, while others needed it
    STALLED = "stalled"  # it is alive, but has not done its part in time


@dataclasses.dataclass(frozen=True)
class Failure:
    kind: FailureKind
    rank: int | None  # the culprit, by its number in the whole program; None if no one rank is
    host: str  # the culprit's, or empty
    text: str

    def to_json(self) -> str:
        return json.dumps([self.kind.value, self.rank, self.host, self.text])

    @classmethod
    def from_json(cls, encoded: str | bytes) -> Failure:
        kind, rank, host, text = json.loads(encoded)
        return cls(FailureKind(kind), rank, host, text)
