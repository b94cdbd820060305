"""Runs the surviving program again and again on one folder of checkpoints."""

import contextlib
import json
import os
import signal
import time

import torch

from support import launchers, warm
from support import surviving_program as program
from support.elastic import loopbacks
from support.processes import TESTS, Processes, is_running, marked_processes, wait_until


def on_hosts(*slots, least=None):
    """A launcher like those of `launchers`, for hosts that are loopback addresses."""

    def launch(size, command):
        flags = ["--gloo", "-H", ",".join(loopbacks(*slots))]
        return launchers.perseusrun(
            size, [*flags, *(["--min-np", least] if least else ()), *command]
        )

    return launch


class SurvivingJob:
    def __init__(self, folder, **variables):
        folder.mkdir(exist_ok=True)
        self.folder, self.checkpoints = folder, folder / "checkpoints"
        self.variables = {"PERSEUS_CHECKPOINT_DIR": str(self.checkpoints), **variables}

    def start(self, size, launch=launchers.perseusrun, python=None, **plan):
        (self.folder / "plan.json").write_text(json.dumps(plan))
        (self.folder / "events").write_text("")
        command = [python or warm.python(), "-m", program.__name__, self.folder]
        # What a killed launcher leaves behind goes with the test's folder.
        scratch = dict.fromkeys(
            ("TMPDIR", "OMPI_MCA_btl_vader_backing_directory"), str(self.folder)
        )
        variables = {"PYTHONPATH": str(TESTS), **scratch, **self.variables}
        self.processes = Processes(launch(size, command), **variables)
        return self

    def events(self, *kinds):
        lines = (self.folder / "events").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] in kinds]

    def until(self, condition):
        has_ended = wait_until(lambda: condition() or None not in self.processes.codes, 90)
        assert has_ended and condition(), self.processes.output

    def last_step(self):
        return max((each["step"] for each in self.events("start", "step")), default=0)

    def pids(self):
        return [each["pid"] for each in sorted(self.events("start"), key=lambda x: x["rank"])]

    def resume(self, size, at, more=3):
        """Requires that it starts after that step, and ends with the weights of one process."""
        output = self.start(size, steps=at + more).processes.succeed()
        assert {each["step"] for each in self.events("start")} == {at}, output
        self.require_one_process(at + more)
        return output

    def require_one_process(self, steps):
        model, optimizer = program.make_training()
        scheduler = program.make_scheduler(optimizer)
        for step in range(steps):
            program.take_step(model, optimizer, scheduler, step)
        found = torch.load(self.folder / "result")
        torch.testing.assert_close(found, model.state_dict(), rtol=1e-3, atol=1e-4)

    def newest(self):
        return max(self.checkpoints.glob("*.ckpt"), default=None)

    def drafts(self):
        return list(self.checkpoints.glob("*.tmp"))

    def kill(self, pids):
        """All of them are stopped first, so that none reacts to another's death."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)
        assert wait_until(lambda: not any(map(is_running, pids)), 30)
        self.processes.finish()


STEPS_A_KILL = 20
_DOWNSAMPLED = {"PERSEUS_DOWNSAMPLE_N_ELEMENTS": "3", "PERSEUS_ACCUMULATE_N_STEPS": "2"}
_POWER_SGD = {"AIAK_POWERSGD_COMPRESSION": "1", "AIAK_START_COMPRESS_ITER": "2"}
_LOCAL = {"PERSEUS_LOCAL_STEPS": "6", "PERSEUS_ALLREDUCE_FUSION": "2", "PERSEUS_WIRE_BITS": "4"}
# The launcher, the variables and the plan.
KINDS_TO_KILL = {
    "residuals": (launchers.perseusrun, _DOWNSAMPLED, {}),
    "plain, mpirun": (launchers.mpirun, {}, {}),
    "sharded O2, elastic": (on_hosts(1, 1, least=1), {"PERSEUS_WIRE_BITS": "8"}, {"sharded O2": 1}),
    "PowerSGD": (on_hosts(1, 1), _POWER_SGD, {}),
    "local steps": (on_hosts(1, 1), _LOCAL, {}),
}


def kill_and_resume(folder, kind, dice, kills):
    """Every step of every run must have an unbroken run's bits. Returns how many kills hit a write.

    A kill comes after a time that the dice choose, and half of them then wait for a write.
    """
    launch, variables, plan = KINDS_TO_KILL[kind]
    plan = {**plan, "steps": STEPS_A_KILL * (kills + 1), "ballast": 1 << 21}
    unbroken = SurvivingJob(folder / "unbroken", **variables, PERSEUS_CHECKPOINT_DIR="")
    unbroken.start(2, launch, **plan).processes.succeed()
    digests = {(x["rank"], x["step"]): x["digest"] for x in unbroken.events("start", "step")}
    job = SurvivingJob(folder / "killed", **variables, PERSEUS_CHECKPOINT_SECONDS="0")
    hits, starts, newest = 0, [], None

    def compare():
        for event in job.events("start", "step", "end"):
            assert event["digest"] == digests[event["rank"], event["step"]], (kind, event)
        assert "warning" not in job.processes.output, job.processes.output
        assert not newest or f"resuming from {newest}" in job.processes.output
        starts.append(job.events("start")[0]["step"])

    for turn in range(1, kills + 1):
        share = {**plan, "steps": STEPS_A_KILL * turn}  # so that every run has steps left to make
        job.start(2, launch, **share, never_ends=True, pause=0.01)
        job.until(lambda: len(job.events("start")) == 2 and job.newest())
        pids = {*job.pids(), *marked_processes(str(job.folder))}
        time.sleep(dice.uniform(0, 0.3))
        if dice.random() < 0.5:
            assert wait_until(job.drafts, 30), job.processes.output
        job.kill(pids)
        hits += bool(job.drafts())
        compare()
        newest = job.newest()
    job.start(2, launch, **plan).processes.succeed()
    compare()
    assert job.events("end")[0]["step"] == plan["steps"]
    assert starts == sorted(starts) and starts[1] > 0, starts
    assert len(os.listdir(job.checkpoints)) <= 3 and not job.drafts()
    return hits
