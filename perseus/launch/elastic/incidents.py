"""What has gone wrong since the job last made progress, and whether trying again is pointless."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable

from perseus.errors import LaunchError
from perseus.failure import Failure

# A program may commit once more, with nothing new, before it comes to the same error.
_COMMITS_WITHOUT_PROGRESS = 1
_MOST_ATTEMPTS = 5  # at errors whose words differ
_MOST_KEPT = 1000


@dataclasses.dataclass(frozen=True)
class Incident:
    """A worker's failure, and what the launcher knows around it."""

    failure: Failure
    generation: int
    exit_code: int = 1
    last_lines: Iterable[bytes] = ()  # more may still arrive
    exception: str = ""
    is_own_fault: bool = False  # and not a kill from outside
    is_consequence: bool = False  # of another worker's
    spoils_result: bool = True  # even if all others finish


class Incidents:
    def __init__(self) -> None:
        self.recent: collections.deque[Incident] = collections.deque(maxlen=_MOST_KEPT)
        self.fruitless_resets = 0  # in a row: after an error, with no worker to blame

    def note_commits(self, count: int, generation: int, ends_in_order: bool) -> None:
        """A member has made so many in the current generation."""
        if count > (0 if ends_in_order else _COMMITS_WITHOUT_PROGRESS):
            self.fruitless_resets = 0
            while self.recent and self.recent[0].generation < generation:
                self.recent.popleft()

    def recurs(self, incident: Incident) -> bool:
        earlier = [
            each
            for each in self.recent
            if each.is_own_fault and each.generation < incident.generation
        ]
        is_same = bool(incident.exception) and any(
            e.exception == incident.exception for e in earlier
        )
        attempts = 1 + len({each.generation for each in earlier})
        return incident.is_own_fault and (is_same or attempts >= _MOST_ATTEMPTS)

    def of_generation(self, generation: int) -> list[Incident]:
        return [each for each in self.recent if each.generation == generation]

    def error(self, reason: str, generation: int, culprit: Incident | None = None) -> LaunchError:
        latest = self.of_generation(generation) or list(self.recent)[-1:]
        culprit = culprit or min(latest, key=lambda each: each.is_consequence, default=None)
        if culprit is None:
            return LaunchError(f"the job failed: {reason}")
        words = culprit.failure.text
        lines = [f"the job failed: {reason}", f"  {words[0].upper()}{words[1:]}"]
        if culprit.last_lines:
            lines += ["  Its last lines:"]
            lines += [f"    {line.decode(errors='replace')}" for line in culprit.last_lines]
        return LaunchError("\n".join(lines), culprit.exit_code or 1, culprit.failure)
