"""Writes the page, and prints its findings."""

from __future__ import annotations

import sys
from pathlib import Path

from perseus.quoting import printable, shorten
from perseus.report import advice, analysis, findings, page, trace


def _beside(source: Path) -> Path:
    stem = source.name if source.suffix == ".html" else source.stem
    return source.with_name(f"{stem}.html")


def _fail(verb: str, path: Path, cause: object) -> bool:
    message = f"perseus report: cannot {verb} {shorten(str(path))}: {cause}"
    print(printable(message), file=sys.stderr)
    return False


def run(source: Path, target: Path | None) -> bool:
    """Returns whether the page was written."""
    try:
        job = analysis.analyse(trace.read(source))
    except (OSError, trace.TraceError) as error:
        return _fail("read", source, getattr(error, "strerror", error))
    found, target = advice.advise(job), target or _beside(source)
    try:
        if target.exists() and target.samefile(source):
            return _fail("write", target, "it is the timeline itself")
        target.write_text(page.render(source.name, job, found), "utf-8")
    except OSError as error:
        return _fail("write", target, error.strerror)
    verdict = [findings.about_advice(job, each) for each in found] or [findings.why_no_advice(job)]
    lines = *findings.summary(job), *verdict, *findings.caveats(job), f"Wrote {target}"
    sys.stdout.write("".join(f"{printable(each)}\n" for each in lines))
    return True
