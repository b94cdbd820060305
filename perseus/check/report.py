"""Prints the findings as they are made, so that a slow step shows where it is."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import perseus
from perseus.alias import switch
from perseus.check import mpi, self_test, variables
from perseus.check.finding import Finding, problem
from perseus.quoting import printable


class Report:
    def __init__(self, is_printed: bool = True) -> None:
        self._is_printed = is_printed
        self._problems: dict[str, None] = {}

    def _print(self, text: str) -> None:
        if self._is_printed:
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "replace").decode(encoding), flush=True)

    def section(self, title: str, findings: Iterable[Finding], width: int = 13) -> None:
        self._print(title)
        for finding in findings:
            if finding.is_problem:
                self._problems[finding.subject] = None
            mark = "PROBLEM: " if finding.is_problem else ""
            text = "\n      ".join(map(printable, finding.text.expandtabs().split("\n")))
            self._print(f"  {printable(finding.subject):{width}}  {mark}{text}")
        self._print("")

    def conclude(self) -> bool:
        """Returns whether all is well."""
        problems = printable(", ".join(self._problems))
        self._print(f"Problems: {problems}" if problems else "All is well.")
        return not problems


def _self_tests(mpirun: str | None, gpus: int, seconds: float) -> Iterator[Finding]:
    yield self_test.run("perseusrun", self_test.PERSEUSRUN, gpus, seconds)
    if mpirun:
        yield self_test.run("mpirun", [mpirun], gpus, seconds)
    else:
        yield Finding("mpirun", "not run: MPI is unusable")


def run(seconds: float) -> bool:
    """Returns whether all is well."""
    report, obstacle = Report(), ""
    versions = [
        Finding("Perseus", f"{perseus.__version__} in {Path(perseus.__file__).parent}"),
        Finding("Python", f"{platform.python_version()} at {sys.executable}"),
    ]
    transports, gpus = [], 0
    try:
        from perseus.check import machine
    except Exception as error:  # a broken torch raises all kinds
        obstacle = "torch or the core does not load"
        versions.append(problem("import", f"{obstacle}: {error!r}. Install it again with pip"))
    else:
        versions += machine.versions()
        transports = machine.transports()
        gpus = machine.gpu_count() if machine.has_usable_gpu() else 0
    found = mpi.examine(seconds)
    report.section("Versions", [*versions, *found.versions])
    report.section("Transports", [*transports, found.transport])
    report.section("Alias", [Finding("horovod", switch.status())])

    in_force = list(variables.in_force(os.environ))
    every_variable = [*in_force, *variables.unknown(os.environ)]
    report.section("Settings", every_variable, max(len(each.subject) for each in every_variable))
    if any(each.is_problem for each in in_force):
        obstacle = "a setting has a bad value"

    if obstacle:
        report.section("Self-test", [Finding("all", f"not run: {obstacle}")])
    else:
        report.section("Self-test", _self_tests(found.usable_mpirun, gpus, seconds))
    return report.conclude()
