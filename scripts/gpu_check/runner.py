"""Runs commands under deadlines, prints their lines as they come, and sums up."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import re
import signal
import subprocess
import threading
import time
import uuid
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_check import ROOT

# Begins a line by which the pytest plugin tells of a test. JSON follows.
EVENT = "@gpu-check "

_MOST_FAILURES_LISTED, _LONGEST_CAUSE = 10, 200
_ERROR = re.compile(r"\b(\w*(Error|Exception|Failed|error): .*|AssertionError)$", re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Stage:
    name: str
    command: Sequence[str]
    seconds: float
    is_vital: bool = False  # its failure ends the check
    why_left_out: str = ""  # it does not apply here, which is no failure


@dataclasses.dataclass
class Outcome:
    name: str
    fault: str = ""
    why_left_out: str = ""
    seconds: float = 0
    lines: list[str] = dataclasses.field(default_factory=list)
    not_started: int = 0
    running: str = ""
    verdicts: dict[str, str] = dataclasses.field(default_factory=dict)  # by test
    causes: dict[str, str] = dataclasses.field(default_factory=dict)  # by failed test

    def describe(self) -> str:
        if self.why_left_out:
            return f"left out, since {self.why_left_out}"
        verdicts = list(self.verdicts.values())
        counts = {each.lower(): verdicts.count(each) for each in ("passed", "FAILED", "skipped")}
        counts["not run"] = self.not_started
        facts = [f"{count} {word}" for word, count in counts.items() if count > 0]
        details = "; ".join(filter(None, [self.fault, ", ".join(facts)]))
        return f"{'FAILED' if self.fault else 'passed':6} {self.seconds:4.0f} s  {details}".rstrip()


class Runner:
    """No stage runs past `seconds` from now."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._start = time.monotonic()
        self._deadline = self._start + seconds
        self._reason_to_stop = ""
        self._printing = threading.Lock()
        self._outcomes: list[Outcome] = []

    def stop(self, reason: str) -> None:
        """Ends the stages that run, and starts no more."""
        self._reason_to_stop = self._reason_to_stop or reason

    def run_all(self, stages: Iterable[Stage], at_once: int = 1) -> list[Outcome]:
        with ThreadPoolExecutor(at_once) as threads:
            return list(threads.map(self.run, stages))

    def run(self, stage: Stage) -> Outcome:
        self._outcomes.append(outcome := Outcome(stage.name))
        start = time.monotonic()
        if reason := self._why_stop():
            outcome.fault = f"not started, since {reason}"
            return outcome
        if stage.why_left_out:
            outcome.why_left_out = stage.why_left_out
            return outcome
        self._say(stage.name, "started")
        outcome.fault = self._supervise(stage, outcome)
        outcome.seconds = time.monotonic() - start
        if outcome.fault and stage.is_vital:
            self.stop(f"{stage.name!r} failed")
        if outcome.running:
            self._note(outcome, "FAILED", outcome.running, "(it did not finish)")
        self._say(stage.name, " ".join(outcome.describe().split()))
        return outcome

    def sum_up(self) -> int:
        """Returns the exit status."""
        print("\nSummary")
        for outcome in self._outcomes:
            print(f"  {outcome.name:12}{outcome.describe()}")
            for test, cause in list(outcome.causes.items())[:_MOST_FAILURES_LISTED]:
                print(f"      {test}\n          {cause}")
            if outcome.fault and outcome.lines and not outcome.causes:
                print("     ", _cause_in("\n".join(outcome.lines), outcome.lines[-1]))
        failed = [outcome.name for outcome in self._outcomes if outcome.fault]
        verdict = f"FAILED: {', '.join(failed)}" if failed else "Passed"
        print(f"{verdict} ({time.monotonic() - self._start:.0f} s)", flush=True)
        return 1 if failed else 0

    def _why_stop(self) -> str:
        if time.monotonic() > self._deadline:
            self.stop("the check's time is up")
        return self._reason_to_stop

    def _supervise(self, stage: Stage, outcome: Outcome) -> str:
        """Returns what went wrong."""
        mark, deadline = uuid.uuid4().hex, time.monotonic() + stage.seconds
        try:
            process = subprocess.Popen(
                stage.command,
                cwd=ROOT,
                env={**os.environ, "GPU_CHECK_STAGE": mark},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            return str(error)
        reader = threading.Thread(target=self._relay, args=(process.stdout, outcome), daemon=True)
        reader.start()
        fault = ""
        while not fault and process.poll() is None:
            time.sleep(0.05)
            if reason := self._why_stop():
                fault = f"stopped, since {reason}"
            elif time.monotonic() > deadline:
                fault = f"stopped at its deadline of {stage.seconds:g} s"
        process.kill()
        _kill_marked(mark)
        reader.join(5)
        return fault or (f"exit status {process.returncode}" if process.returncode else "")

    def _relay(self, lines: Iterable[str], outcome: Outcome) -> None:
        for line in lines:
            text, _, event = line.rstrip().partition(EVENT)
            if text:
                outcome.lines.append(text)
                self._say(outcome.name, text)
            if event:
                self._note(outcome, *json.loads(event))

    def _note(self, outcome: Outcome, kind: str, subject: str, remark: str) -> None:
        if kind == "selected":
            outcome.not_started = int(subject)
        elif kind == "started":
            outcome.running = subject
            outcome.not_started -= 1
        else:
            outcome.running, outcome.verdicts[subject] = "", kind
            if kind == "FAILED":
                outcome.causes.setdefault(subject, _cause_in(remark, remark.partition("\n")[0]))
            self._say(outcome.name, f"{kind} {subject} {remark}")

    def _say(self, name: str, text: str) -> None:
        with self._printing:
            for line in text.splitlines():
                print(f"{time.monotonic() - self._start:4.0f} s {name:>11} | {line}", flush=True)


def _cause_in(text: str, otherwise: str) -> str:
    """The first error, as one rank's failure brings about the others'."""
    return (found[0] if (found := _ERROR.search(text)) else otherwise)[:_LONGEST_CAUSE]


def _kill_marked(mark: str) -> None:
    """Ranks have sessions of their own and may be orphans, but they inherit the stage's mark."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"GPU_CHECK_STAGE={mark}".encode() in (folder / "environ").read_bytes():
                os.kill(int(folder.name), signal.SIGKILL)
