"""Where ranks listen for `perseus status`.

Abstract Unix sockets leave no file behind, and cannot be reached from another host.
"""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path


def _prefix() -> str:
    return f"perseus-status-{os.geteuid()}-"


def name_of(secret: bytes, rank: int) -> str:
    """All users can see it, so it must not give the job's secret away."""
    return f"{_prefix()}{hashlib.sha256(b'status' + secret).hexdigest()[:12]}-{rank}"


def find() -> dict[str, list[str]]:
    """By job, the sockets of its ranks on this host, from the lowest rank."""
    listing = Path("/proc/net/unix").read_text(errors="replace")
    found = re.findall(rf" @({_prefix()}([0-9a-f]{{12}})-(\d+))$", listing, re.MULTILINE)
    jobs: dict[str, list[str]] = {}
    for name, job, _ in sorted(set(found), key=lambda each: (each[1], int(each[2]))):
        jobs.setdefault(job, []).append(name)
    return jobs
