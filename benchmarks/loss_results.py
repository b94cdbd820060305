"""The raw results of the benchmark of loss, in a file that each new result is merged into."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from loss_plan import TIMING

Row = dict[str, Any]


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path
        saved = json.loads(path.read_text()) if path.exists() else {}
        self.link: str = saved.get("link", "")  # as it was measured for the timing
        self._parts: dict[str, dict[str, dict[str, Row]]] = saved.get("parts", {})

    def set_link(self, text: str) -> None:
        self.link = text
        self._save()

    def add(self, part: str, row: Row) -> None:
        """It replaces the entry's rows of the same seed, and those of another length."""
        earlier = self.by_seed(part, row["entry"]).items()
        kept = {seed: each for seed, each in earlier if each.get("steps") == row.get("steps")}
        self._parts.setdefault(part, {})[row["entry"]] = {**kept, str(row["seed"]): row}
        self._save()

    def by_seed(self, part: str, entry: str) -> dict[str, Row]:
        return self._parts.get(part, {}).get(entry, {})

    def steps(self, part: str, entry: str) -> int:
        return int(next(iter(self.by_seed(part, entry).values()))["steps"])

    def cost(self, entry: str) -> Row | None:
        """The ms and MB of a step between sites."""
        return next(iter(self.by_seed(TIMING, entry).values()), None)

    def _save(self) -> None:
        self._path.write_text(json.dumps({"link": self.link, "parts": self._parts}) + "\n")
