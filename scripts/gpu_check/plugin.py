"""A pytest plugin: keeps the tests of one part, and tells the runner of each as it goes."""

from __future__ import annotations

import json
import sys

import pytest

from gpu_check.parts import part_of
from gpu_check.runner import EVENT


def _tell(kind: str, subject: object, remark: str = "") -> None:
    print(EVENT + json.dumps([kind, str(subject), remark]), file=sys.__stdout__, flush=True)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--part", help="a part of scripts/gpu-check")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if part := config.getoption("part"):
        items[:] = [item for item in items if part_of(item.nodeid) == part]


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        _tell("FAILED", report.nodeid, f"(cannot be imported)\n{report.longreprtext}")


def pytest_collection_finish(session: pytest.Session) -> None:
    _tell("selected", len(session.items))


def pytest_runtest_logstart(nodeid: str) -> None:
    _tell("started", nodeid)


_seconds_to_set_up = 0.0


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """A failure is told in full at once, since pytest may never come to its summary."""
    global _seconds_to_set_up
    if report.when == "setup":
        _seconds_to_set_up = report.duration
    seconds = _seconds_to_set_up + (report.duration if report.when == "call" else 0)
    if report.failed:
        texts = [report.longreprtext, *(f"{title}:\n{text}" for title, text in report.sections)]
        _tell("FAILED", report.nodeid, "\n".join([f"({seconds:.1f} s, {report.when})", *texts]))
    elif report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
        _tell("skipped", report.nodeid, f"({reason.removeprefix('Skipped: ')})")
    elif report.when == "call":
        _tell("passed", report.nodeid, f"({seconds:.1f} s)")


def pytest_report_teststatus(report: pytest.TestReport) -> tuple[str, str, str]:
    """No dots."""
    return report.outcome, "", ""
