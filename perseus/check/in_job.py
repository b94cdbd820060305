"""`perseus check` as the ranks of a job. All make the same report, and rank 0 prints it."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from perseus import settings
from perseus.check import installations, watchdog
from perseus.check.finding import Finding, problem
from perseus.check.report import Report
from perseus.errors import HorovodInternalError, SettingsError, StartError
from perseus.failure import FailureKind
from perseus.quoting import printable
from perseus.rendezvous import detection

if TYPE_CHECKING:
    from perseus.rendezvous.base import Rendezvous


def launch() -> detection.Launch | None:
    """None unless this is one of several ranks. Variables that lead to no job are leftovers."""
    given = detection.launchers_variables(os.environ)
    # A value of this one that does not suit the launcher is for the job's report to name.
    without = {k: v for k, v in given.items() if k != settings.variable_of("use_ddp_launcher")}
    for variables in (given, without):
        with contextlib.suppress(SettingsError, StartError):
            found = detection.detect(variables)
            has_no_store = found.launcher is detection.Launcher.TORCHRUN and (
                "MASTER_ADDR" not in given
            )
            return None if found.size == 1 or has_no_store else found
    return None


def _environment(seconds: float) -> dict[str, str]:
    environment = dict(os.environ)
    environment.pop(settings.variable_of("timeline"), None)  # it may hold a real job's
    timeout = min(settings.read_one(environment, "timeout"), max(seconds, 1))
    return environment | {settings.variable_of("timeout"): str(timeout)}


class _Check:
    def __init__(self, rank: int, seconds: float) -> None:
        self._rank, self._seconds = rank, seconds
        self._rendezvous: Rendezvous | None = None
        self._has_met = False
        self._end_job: Callable[[], None] = lambda: None
        self._report = Report(is_printed=rank == 0)
        self._watchdog = watchdog.Watchdog(seconds, self._complain)

    def run(self) -> bool:
        try:
            rendezvous = self._meet()
            self._examine(rendezvous)
            is_well = self._report.conclude()
            self._watchdog.begin("ending the job")
            rendezvous.everyone(lambda: None)  # or a launcher might end rank 0 in mid-report
            self._end_job()
            return is_well
        except (HorovodInternalError, SettingsError) as error:
            self._watchdog.begin("ending the job")
            if self._rank == 0 or not self._has_rank_0_heard(error):
                self._complain(error)
            watchdog.linger()
            with contextlib.suppress(HorovodInternalError):
                self._end_job()
            return False
        finally:
            self._watchdog.stop()

    def _meet(self) -> Rendezvous:
        from perseus.rendezvous import launchers

        if settings.WORKER_VARIABLE in os.environ:
            raise SettingsError("the check needs fixed hosts: leave out perseusrun's elastic flags")
        self._watchdog.begin("meeting the other ranks")
        given = detection.launchers_variables(os.environ)
        self._rendezvous = rendezvous = launchers.meet(given, detection.detect(given))
        rendezvous.start_seconds = rendezvous.step_seconds = self._seconds
        rendezvous.entrance = "perseus check"
        rendezvous.everyone(lambda: None)
        self._has_met = True
        self._watchdog.begin("loading torch")
        return rendezvous

    def _examine(self, rendezvous: Rendezvous) -> None:
        report = self._report
        cards = rendezvous.everyone(lambda: installations.describe(rendezvous.host_label))
        report.section("Versions", installations.versions(cards))
        given = installations.given_settings(cards)
        report.section("Settings", given, max(13, *(len(each.subject) for each in given)))
        if not (installations.have_one_version(cards) and installations.have_valid_settings(cards)):
            return report.section("Self-test", [Finding("all", "not run: no job could start")])

        from perseus.check import running
        from perseus.runtime import current, startup

        self._watchdog.begin("connecting the hosts")
        job = startup.start_at(rendezvous, _environment(self._seconds))
        current.adopt(job)
        self._end_job = current.shutdown
        self._watchdog.begin("the self-test")
        report.section("Self-test", running.self_test(job, all(card["gpus"] for card in cards)))
        report.section("Links", running.link_test(job, self._watchdog))

    def _has_rank_0_heard(self, error: Exception) -> bool:
        failure = getattr(error, "failure", None)
        if failure is None:  # a step's verdict, if the ranks have met
            return isinstance(error, SettingsError) and self._has_met
        return failure.kind is FailureKind.FAILED or failure.rank not in (0, None)

    def _complain(self, cause: Exception | str) -> None:
        text = str(cause)
        # An error of this rank's own says more than that the others have not come to hear it.
        if self._rendezvous and self._rendezvous.unshared_error:
            text = self._rendezvous.unshared_error
        if not (self._has_met or isinstance(cause, SettingsError)):
            text += ". To check this host alone, add --local"
        if self._rank == 0:
            self._report.section("Failure", [problem("job", text)])
            self._report.conclude()
        else:
            line = f"perseus check: rank {self._rank} on host {socket.gethostname()}: {text}"
            print(f"{printable(line)}\n", end="", file=sys.stderr, flush=True)


def run(rank: int, seconds: float) -> bool:
    """Returns whether all is well."""
    return _Check(rank, seconds).run()
