"""Runs a job to its end after one fault, and checks all that is promised of that."""

import contextlib
import dataclasses
import json
import os
import random
import re
import signal
import time

from perseus.failure import Failure, FailureKind
from support import launchers, warm
from support.processes import TESTS, Processes, is_running, marked_processes, wait_until

SIZE = 4
TIMEOUT = 3
HOST_OF_RANK = (0, 0, 1, 1)

ON_ONE_HOST = ("perseusrun", "perseusrun --mpi", "mpirun", "torchrun")
ON_TWO_HOSTS = ("perseusrun, ssh", "perseusrun --mpi, ssh", "srun")
SILENT = ("freeze", "cut off")
FAULTS = ("kill", "raise", "exit 0", "exit 3", "vanish", *SILENT)

_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
_KINDS = {
    **dict.fromkeys(SILENT, (FailureKind.SILENT,)),
    **dict.fromkeys(("kill", "vanish"), (FailureKind.LOST,)),
}
# One that is interrupted halfway through a step fails the job, and MPI may be aborted first.
_KINDS_OF_AN_EXIT = (FailureKind.LEFT, FailureKind.FAILED, FailureKind.LOST)
_EXIT_CODES = {"kill": 137, "raise": 1, "exit 3": 3}


@dataclasses.dataclass(frozen=True)
class Case:
    launcher: str
    fault: str
    victim: int
    seed: int = 0

    def __str__(self):
        return f"{self.launcher}: {self.fault} of rank {self.victim}"

    @classmethod
    def draw(cls, seed):
        dice = random.Random(seed)
        fault = dice.choice(FAULTS)
        if fault == "cut off":
            return cls(dice.choice(ON_TWO_HOSTS), fault, 2, seed)
        return cls(dice.choice(ON_ONE_HOST + ON_TWO_HOSTS), fault, dice.randrange(SIZE), seed)


def _launch(case, cluster, folder):
    command = [warm.python(), "-m", "support.faulty_program", folder, case.seed, case.fault]
    variables = {
        "PYTHONPATH": str(TESTS),
        "GLOO_TIMEOUT_SECONDS": str(TIMEOUT),
        "TEST_MARK": str(folder),
    }
    name, *flags = case.launcher.replace(", ssh", "").split()
    if "mpi" in case.launcher:
        launchers.require_mpirun()
    if case.launcher.endswith("ssh"):
        return cluster.perseusrun(
            *flags, "-np", SIZE, "-H", "alpha:2,beta:2", *command, **variables
        )
    if name == "srun":
        return Processes(launchers.srun_on_hosts(cluster, HOST_OF_RANK, command), **variables)
    if name == "torchrun":
        [[_, *torchrun]] = launchers.torchrun(SIZE, command)
        return Processes([[warm.python(), *torchrun]], **variables)
    return Processes(getattr(launchers, name)(SIZE, [*flags, *command]), **variables)


def _records(folder, what):
    return {int(path.suffix[1:]): json.loads(path.read_text()) for path in folder.glob(f"{what}.*")}


def run(case, cluster, folder):
    """Returns the seconds from the fault to the last survivor's error, or None if none had time."""
    job = _launch(case, cluster, folder)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(job.stop)
        assert wait_until(lambda: len(_records(folder, "ready")) == SIZE or any(job.codes), 120)
        assert not any(job.codes), job.output
        pids = {rank: facts["pid"] for rank, facts in _records(folder, "ready").items()}
        time.sleep(random.Random(case.seed).uniform(0, 0.3))
        if case.fault == "cut off":
            cleanup.enter_context(cluster.hosts[1].cut_off())
        else:
            os.kill(pids[case.victim], _SIGNALS.get(case.fault, signal.SIGUSR2))
        started = time.monotonic()
        if (case.launcher, case.fault) == ("srun", "freeze"):  # as --kill-on-bad-exit would
            assert wait_until(lambda: job.codes.count(None) == 1, 60), job.output
            os.kill(pids[case.victim], signal.SIGKILL)
        job.finish(60)
    assert wait_until(lambda: not marked_processes(str(folder)), 60), "processes are left"
    assert wait_until(lambda: not any(map(is_running, pids.values())), 10), "ranks are left"
    assert not _records(folder, "wrong")
    assert any(job.codes), job.output
    errors = _check_errors(case, _records(folder, "error"), job.output)
    if case.launcher.startswith("perseusrun"):
        _check_summary(case, job, errors)
    started = _records(folder, "fault").get(case.victim, {"time": started})["time"]
    return max((facts["time"] - started for facts in errors.values()), default=None)


def _check_errors(case, errors, output):
    lost = [2, 3] if case.fault == "cut off" else [case.victim]
    errors = {rank: facts for rank, facts in errors.items() if rank not in lost}
    host = ("alpha", "beta")[HOST_OF_RANK[case.victim]] if case.launcher in ON_TWO_HOSTS else ""
    for facts in errors.values():
        assert f"rank {case.victim} on host {host}" in facts["text"], output
        failure = Failure.from_json(facts["failure"])
        assert failure.rank == case.victim and failure.host.startswith(host), output
        assert failure.kind in _KINDS.get(case.fault, _KINDS_OF_AN_EXIT), output
    may_end_first = "mpi" in case.launcher or case.launcher == "torchrun"
    assert len(errors) == SIZE - len(lost) or may_end_first, output
    assert errors or case.fault not in SILENT, output
    return errors


def _check_summary(case, job, errors):
    if case.fault == "vanish" and not errors:  # mpirun was quicker than any rank
        return
    assert re.search(f"perseusrun: the job failed: rank {case.victim} on host", job.output), (
        job.output
    )
    if case.fault in _EXIT_CODES:
        assert job.codes == [_EXIT_CODES[case.fault]], job.output
